image: {repository: my-image}
config: {models: [my-model]}
engines: {selector: {app: my-engines}}
gateway: {provider: gke, timeoutSeconds: 470}
