"""Each observer takes the outcomes of requests that concern it. One that is off is not there at all."""
