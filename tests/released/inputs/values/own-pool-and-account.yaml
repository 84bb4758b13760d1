mode: gateway
image: {repository: my-image}
config: {models: [my-model]}
engines: {inferencePool: my-pool}
serviceAccount: {create: false, name: my-account}
rbac: {create: false}
disruptionBudget: {enabled: false}
