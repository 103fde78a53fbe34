"""Tiny random cross-encoders, so that no test need download one."""

import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

WINDOW = 128
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


def letter_tokenizer():
    """One token an ASCII character. As with SentencePiece, the special tokens are ordinary pieces too."""
    letters = "▁" + string.digits + string.ascii_letters + string.punctuation + "\n"
    tokenizer = Tokenizer(
        models.Unigram([(token, 0.0) for token in SPECIAL_TOKENS] + [(letter, -1.0) for letter in letters], 3)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def make_cross_encoder(folder, *, family="bert", kind=AutoModelForSequenceClassification, **settings):
    tokenizer = letter_tokenizer()
    defaults = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": WINDOW,
        "initializer_range": 0.15,
        "pad_token_id": 1,
        "num_labels": 1,
    }
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, **defaults | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which would hide a mix-up.
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    inputs = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>", model_input_names=inputs
    ).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@torch.no_grad()
def checkpoint_scores(folder, question, passages):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer([question], [passage], return_tensors="pt")).logits.item() for passage in passages]
