"""Rank sentences by meaning with MiniLM, fetched from the Hugging Face hub (90 MB, once)."""

from collections import Counter

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import partita

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my model run faster?"
SENTENCES = [
    "The cat sleeps on the windowsill.",
    "Compiling a neural network speeds up inference.",
    "Rain is expected on Tuesday.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
encodings = tokenizer.encode_batch([QUERY, *SENTENCES])
ids = np.array([encoding.ids for encoding in encodings], np.int64)
mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)

session = partita.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
[tokens] = session.run(None, feeds)

vectors = (tokens * mask[..., None]).sum(axis=1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
print(QUERY)
for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
    print(f"{score:6.2f}  {sentence}")
print("Nodes:", dict(Counter(record.tier or record.status for record in session.placement())))
