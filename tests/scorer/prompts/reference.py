"""Runs in the reference environment: answers jobs from stdin with `transformers` itself."""

import json
import sys

from transformers import AutoTokenizer


def answer(tokenizer, case):
    if "text" in case:
        limit = case.get("max_length")
        options = {"truncation": limit is not None, "max_length": limit}
        return tokenizer(case["text"], add_special_tokens=case["add_special_tokens"], **options).input_ids
    try:
        text = tokenizer.apply_chat_template(case["messages"], tokenize=False, **case["kwargs"])
    except Exception:
        return None
    return tokenizer(text, add_special_tokens=False).input_ids


def run(job):
    tokenizer = AutoTokenizer.from_pretrained(job["folder"], truncation_side="left")
    if "export" in job:
        tokenizer.save_pretrained(job["export"])
    return [answer(tokenizer, case) for case in job["cases"]]


if __name__ == "__main__":
    json.dump({name: run(job) for name, job in json.load(sys.stdin).items()}, sys.stdout)
