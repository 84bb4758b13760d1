"""`transport: nghttp2`: a gRPC server on libnghttp2 that runs on the event loop, with no threads.

It stands in for `grpc.aio.Server`, and takes the same handlers. The library does all of HTTP/2. This package
adds the sockets, and what gRPC puts on top: a length before each message, and a status after the last.
"""
