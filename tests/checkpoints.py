"""Tiny random checkpoints, so that most tests need no download."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedTokenizerFast

VOCAB, LAYERS, CONTEXT = 260, 6, 160
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    """One token a byte, and a start token that it adds itself."""
    tokens = ["<pad>", "<s>", "</s>", "<extra>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(tokens[:4])
    return tokenizer


def make_checkpoint(
    folder, *, family="llama", tokenizer=True, shard_size="1GB", stored_dtype=torch.float32, whole=None, **settings
):
    """With `whole`, the other settings of a multimodal model, `settings` are its text's."""
    defaults = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.15,  # Large enough for attention to have favourites.
        "eos_token_id": None,
        "bos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    if whole is None:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | settings))
    else:
        config = AutoConfig.for_model(family, text_config=defaults | settings, **whole)
        model = AutoModelForMultimodalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("_bias"):  # They start as ones or zeros, which would hide a mix-up.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(stored_dtype).save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        PreTrainedTokenizerFast(
            tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
        ).save_pretrained(folder)
    return folder


def load_model(folder, loader=AutoModelForCausalLM):
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def last_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0, -1].numpy()


def random_prompt(length, seed=0):
    return torch.randint(4, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    """`change` alters their dictionary in place."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
