image: {repository: my-image}
config: {models: [my-model]}
engines: {service: my-engines}
