paths: all
shadow: true
queue: false
engine: sglang
models: [org/model]
discovery: {kubernetes: {inference_pool: engines}}
lease: {name: router, service: picker, handover_seconds: 7}
