{{- /* Reads a quantity as Kubernetes or the router's config spells it: 1.5Gi, 32MiB, 2G or 1e9. */ -}}
{{- define "prefixroute.number" -}}
{{- $text := toString . | lower | nospace | replace "_" "" | trimSuffix "b" -}}
{{- $unit := regexFind "[kmgt]i?$" $text -}}
{{- $factors := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 0x400 "mi" 0x100000 "gi" 0x40000000 "ti" 0x10000000000 -}}
{{- trimSuffix $unit $text | float64 | mulf (get $factors $unit) | int64 -}}
{{- end -}}

{{- /*
Takes a container's resources and the bytes that it may need, and adds a memory limit unless there is one.
Kubernetes refuses a limit below the request, so a large request raises the limit.
*/ -}}
{{- define "prefixroute.withMemoryLimit" -}}
{{- $resources := first . | default dict | deepCopy -}}
{{- $request := ($resources.requests).memory | default 0 | include "prefixroute.number" -}}
{{- $limit := divf (max (last .) (mul 2 $request)) 0x40000000 | ceil | printf "%.0fGi" -}}
{{- merge $resources (dict "limits" (dict "memory" $limit)) | toYaml -}}
{{- end -}}

{{- /* The limit is above the sum of the bounds in docs/scaling.md, and follows those that the config changes. */ -}}
{{- define "prefixroute.routerResources" -}}
{{- $config := .Values.config -}}
{{- $queue := ternary $config.queue dict (kindIs "map" $config.queue) -}}
{{- $index := $config.max_index_blocks | default 20e6 | include "prefixroute.number" | mul 220 -}}
{{- $held := $queue.max_bytes | default "256Mi" | include "prefixroute.number" | mul 2 -}}
{{- $bodies := $config.max_body_bytes | default "32Mi" | include "prefixroute.number" | mul 6 -}}
{{- $tokenizers := include "prefixroute.number" "768Mi" | mul (include "prefixroute.modelCount" .) -}}
{{- $rest := include "prefixroute.number" "1Gi" -}}
{{- include "prefixroute.withMemoryLimit" (list .Values.resources (add $index $held $bodies $tokenizers $rest)) -}}
{{- end -}}

{{- define "prefixroute.envoyResources" -}}
{{- include "prefixroute.withMemoryLimit" (list .Values.envoy.resources (include "prefixroute.number" "4Gi")) -}}
{{- end -}}

{{- /*
Envoy keeps every open request's body, and has no bound on their sum. A kill would cut all responses, so it
refuses new requests first. The rest of the limit is for the bodies that are still arriving.
*/ -}}
{{- define "prefixroute.envoyOverload" -}}
overload_manager:
  refresh_interval: 0.1s
  resource_monitors:
    - name: envoy.resource_monitors.fixed_heap
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
        max_heap_size_bytes: "{{ (include "prefixroute.envoyResources" . | fromYaml).limits.memory | include "prefixroute.number" }}"
  actions:
    - name: envoy.overload_actions.stop_accepting_requests
      triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.75}}]
{{- end -}}
