mode: gateway
replicas: 1
image: {repository: my-image, tag: 4711}
config: {models: [my-model]}
engines: {selector: {app: my-engines}, targetPorts: [4700, 4701], eventsListenPort: 4757}
gateway: {failureMode: FailClose, tlsSecretName: my-tls-secret}
ipv6: true
shutdown: {drainSeconds: 476}
networkPolicy: {enabled: true}
