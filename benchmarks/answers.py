"""What the paper's policy does to answers, on LongBench-format JSONL (`context`, `input`, `answers`)."""

import argparse
import json
import re
import string
from pathlib import Path

import numpy as np

from lazyllm_runtime import LLM


def words(text: str) -> set[str]:
    return set(re.sub(f"[{re.escape(string.punctuation)}]", "", text.lower()).split()) - {"a", "an", "the"}


def question_score(llm: LLM, record: dict, policy: str) -> tuple[float, float]:
    """The share of the answer's words in the reply, which starts with "Answer:"; and the share computed."""
    text = f"{record['context']}\n\nAnswer from the documents in a few words.\nQuestion: {record['input']}"
    encoder = llm._prompts
    completion = llm.generate(
        encoder.encode([{"role": "user", "content": text}]) + encoder.encode("Answer:"), 24, policy
    )
    recalls = [len(words(answer) & words(completion.text)) / max(1, len(words(answer))) for answer in record["answers"]]
    return max(recalls), completion.stats.prompt_computed


def lookup_score(llm: LLM, record: dict, policy: str) -> tuple[float, float]:
    """Whether the value is in the reply; and the share computed."""
    completion = llm.generate(f"{record['context']}\nThe value of key {record['input']} is", 12, policy)
    return any(answer in completion.text for answer in record["answers"]), completion.stats.prompt_computed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("task", choices=["questions", "lookup"])
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    llm, score = LLM(options.bundle), question_score if options.task == "questions" else lookup_score
    records = [json.loads(line) for line in options.data.read_text("utf-8-sig").split("\n") if line.strip()]
    dense, paper = (100 * np.array([score(llm, record, policy) for record in records]) for policy in ("dense", "paper"))
    change = paper[:, 0] - dense[:, 0]
    print(
        f"{len(records)} records: dense {dense[:, 0].mean():.1f}, paper {paper[:, 0].mean():.1f}, "
        f"change {change.mean():+.1f} (standard error {change.std(ddof=1) / len(change) ** 0.5:.1f}), "
        f"{paper[:, 1].mean():.0f}% of the prompt computed by the end"
    )


if __name__ == "__main__":
    main()
