# Just enough of other projects' APIs to check what the chart and the router use of them.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, for tests"}
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, targetPorts, endpointPickerRef]
              properties:
                selector:
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels: {type: object, minProperties: 1, additionalProperties: {type: string}}
                targetPorts:
                  type: array
                  items: {type: object, required: [number], properties: {number: {type: integer}}}
                endpointPickerRef:
                  type: object
                  required: [name, port]
                  properties:
                    name: {type: string}
                    port: {type: object, required: [number], properties: {number: {type: integer}}}
                    failureMode: {type: string, enum: [FailOpen, FailClose]}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                jobLabel: {type: string}
                selector:
                  type: object
                  properties: {matchLabels: {type: object, additionalProperties: {type: string}}}
                endpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: {type: string}
                      path: {type: string}
                      interval: {type: string}
                      relabelings:
                        type: array
                        items: {type: object, properties: {action: {type: string}, regex: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [groups]
              properties:
                groups:
                  type: array
                  items: {type: object, required: [name], x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: destinationrules.networking.istio.io}
spec:
  group: networking.istio.io
  scope: Namespaced
  names: {kind: DestinationRule, plural: destinationrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [host]
              properties:
                host: {type: string}
                trafficPolicy:
                  type: object
                  properties:
                    tls: {type: object, properties: {mode: {type: string}, insecureSkipVerify: {type: boolean}}}
                    connectionPool:
                      type: object
                      properties:
                        tcp: {type: object, properties: {connectTimeout: {type: string}}}
                        http:
                          type: object
                          properties:
                            http2KeepAlive: {type: object, properties: {interval: {type: string}, timeout: {type: string}}}
                    outlierDetection:
                      type: object
                      properties:
                        consecutive5xxErrors: {type: integer}
                        splitExternalLocalOriginErrors: {type: boolean}
                        consecutiveLocalOriginFailures: {type: integer}
                        interval: {type: string}
                        baseEjectionTime: {type: string}
                        maxEjectionPercent: {type: integer}
                    loadBalancer:
                      type: object
                      properties:
                        localityLbSetting: {type: object, properties: {enabled: {type: boolean}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: healthcheckpolicies.networking.gke.io}
spec:
  group: networking.gke.io
  scope: Namespaced
  names: {kind: HealthCheckPolicy, plural: healthcheckpolicies}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, required: [targetRef, default], x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gcpbackendpolicies.networking.gke.io}
spec:
  group: networking.gke.io
  scope: Namespaced
  names: {kind: GCPBackendPolicy, plural: gcpbackendpolicies}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, required: [targetRef, default], x-kubernetes-preserve-unknown-fields: true}
