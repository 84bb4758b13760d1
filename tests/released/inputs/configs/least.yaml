models: [smol]
endpoints: [10.0.0.1:8000]
