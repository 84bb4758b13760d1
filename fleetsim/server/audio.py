"""vLLM's speech routes: a multipart upload and a WebSocket. The transcript states the size of the audio."""

import base64
import io
import time
import uuid

import msgspec
from aiohttp import WSMsgType, web
from python_multipart import parse_form
from python_multipart.multipart import Field, File

from fleetsim.server.replies import Json
from fleetsim.server.served_model import RequestError, ServedModel

UPLOAD_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_BYTES_PER_SECOND = 32_000


class _ClientEvent(msgspec.Struct):
    type: str
    model: str | None = None
    audio: str = ""
    final: bool = False


class Audio:
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, self._upload) for path in UPLOAD_PATHS),
            web.get("/v1/realtime", self._realtime),
        ]

    async def _upload(self, request: web.Request) -> web.Response:
        fields: list[Field] = []
        files: list[File] = []
        try:
            headers = {"Content-Type": request.headers.get("content-type", "").encode()}
            parse_form(headers, io.BytesIO(await request.read()), fields.append, files.append)
        except ValueError as error:
            raise RequestError(400, f"The body is not a form: {error}") from None
        sizes = {file.field_name: file.size for file in files}
        for file in files:
            file.close()
        # When a field is repeated, vLLM's web framework takes the last.
        named = {field.field_name: field.value for field in fields}.get(b"model")
        self._model.adapter_of(named.decode(errors="replace") if named else None)
        if b"file" not in sizes:
            raise RequestError(400, "The form has no file.")
        usage = {"type": "duration", "seconds": -(-sizes[b"file"] // _BYTES_PER_SECOND)}
        return web.json_response({"text": _transcript(sizes[b"file"]), "usage": usage})

    async def _realtime(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        session_id = f"sess-{uuid.uuid4().hex[:16]}"
        await socket.send_json({"type": "session.created", "id": session_id, "created": int(time.time())})
        session = _Session(self._model)
        async for message in socket:
            if message.type is not WSMsgType.TEXT:
                break
            for event in session.answer(message.data):
                await socket.send_json(event)
        return socket


class _Session:
    """One WebSocket. The client names a model, appends audio, and gets the transcript at its final commit."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._has_model = False
        self._audio_bytes = 0

    def answer(self, message: str) -> list[Json]:
        try:
            event = msgspec.json.decode(message, type=_ClientEvent)
            if event.type == "session.update":
                self._model.adapter_of(event.model)
                self._has_model = True
            elif event.type == "input_audio_buffer.append":
                self._audio_bytes += len(base64.b64decode(event.audio))
            elif event.type != "input_audio_buffer.commit":
                return [_error(f"Unknown event type: {event.type}", "unknown_event")]
            elif not self._has_model:
                return [_error("Send session.update with a model first.", "model_not_validated")]
            elif event.final:
                text, self._audio_bytes = _transcript(self._audio_bytes), 0
                return [
                    {"type": "transcription.delta", "delta": text},
                    {"type": "transcription.done", "text": text, "usage": None},
                ]
        except RequestError as error:
            return [_error(str(error), "model_not_found")]
        except ValueError as error:
            return [_error(str(error), "invalid_json")]
        return []


def _transcript(audio_bytes: int) -> str:
    return f"{audio_bytes} bytes of audio"


def _error(message: str, code: str) -> Json:
    return {"type": "error", "error": message, "code": code}
