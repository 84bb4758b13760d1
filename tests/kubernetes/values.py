"""Chart values that turn every part on."""

MODES = {
    "envoy": {
        "engines": {"service": "vllm", "port": 8000, "eventsPort": 5557, "replayPort": 5857, "ranks": 2}
    },
    "gateway": {
        "mode": "gateway",
        "replicas": 1,
        "engines": {"selector": {"app": "vllm"}, "eventsListenPort": 5557},
        "gateway": {"tlsSecretName": "picker-tls"},
    },
    "envoy-standby": {"standby": True, "engines": {"service": "vllm"}},
    **{
        provider: {
            "gateway": {"provider": provider},
            "standby": standby,
            "engines": {"selector": {"app": "vllm"}},
        }
        for provider, standby in {"istio": True, "gke": True, "agentgateway": False}.items()
    },
}
GKE_SUBNET = {"networkPolicy": {"clients": [{"ipBlock": {"cidr": "198.51.100.0/24"}}]}}
_HELPER = {
    "image": "busybox",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
EVERYTHING = {
    "image": {"repository": "prefixroute", "digest": "sha256:" + "ab" * 32},
    "config": {"models": [{"name": "tiny", "tokenizer": "/tokenizer/tiny"}], "max_index_blocks": 20_000_000},
    "tokenizer": {
        "hubToken": {"secretName": "hub"},
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
    },
    "envoy": {"accessLog": True},
    "networkPolicy": {"enabled": True, "egress": [{"ports": [{"port": 443}]}]},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "alerts": {"enabled": True, "labels": {"release": "monitoring"}},
    "dashboard": {"enabled": True},
    "service": {"annotations": {"team": "inference"}},
    "serviceAccount": {"annotations": {"team": "inference"}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "imagePullSecrets": [{"name": "registry"}],
    "envFrom": [{"configMapRef": {"name": "more", "optional": True}}],
    "commonLabels": {"team": "platform", "cost-centre": "7"},
    "extraVolumes": [{"name": "traces", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "traces", "mountPath": "/traces"}],
    "extraContainers": [{"name": "shipper", **_HELPER}],
    "extraInitContainers": [{"name": "fetch", **_HELPER}],
    "podAnnotations": {"team": "inference"},
    "podLabels": {"team": "inference"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
}
