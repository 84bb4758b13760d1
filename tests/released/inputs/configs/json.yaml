{"models": "smol", "endpoints": "10.0.0.1:8000", "max_waiting": null, "deadline_seconds": 1.5}
