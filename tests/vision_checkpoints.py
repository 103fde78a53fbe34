"""Tiny random vision-language checkpoints, and chats with pictures."""

import base64
import io

import torch
import transformers
from tokenizers import processors
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

from lazyllm_export.vision.pictures import drawn_picture
from tests.checkpoints import byte_tokenizer

SIDE, LAYERS, CONTEXT = 32, 5, 400
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text + ' ' }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "initializer_range": 0.12}


def make_vision_checkpoint(folder, family="llava", encoder="clip_vision_model", images=None, **settings):
    bytes_only = byte_tokenizer()
    bytes_only.add_special_tokens(_SPECIAL)
    if family == "idefics3":  # Its template writes the start token, and LLaVA's leaves that to the tokenizer.
        bytes_only.post_processor = processors.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytes_only, bos_token="<s>", eos_token="</s>")
    text = _SIZES | {"model_type": "llama", "num_hidden_layers": LAYERS, "num_key_value_heads": 2}
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT, "eos_token_id": None}
    vision = _SIZES | {"num_hidden_layers": 2, "image_size": SIDE, "patch_size": 8}
    shared = {"text_config": text | settings.pop("text", {}), "pad_token_id": 0}
    placeholder = tokenizer.convert_tokens_to_ids("<image>")
    if family == "idefics3":
        vision["patch_size"] = 4
        config = {"vision_config": vision, "scale_factor": 2, "image_token_id": placeholder}
        sizes = {"size": {"longest_edge": 2 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, 16, "{{ bos_token }}" + TEMPLATE
        )
    else:
        config = {"vision_config": vision | {"model_type": encoder}, "image_token_index": placeholder}
        images = images or transformers.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SIDE)
        strategy, extra = settings.get("vision_feature_select_strategy", "default"), int("clip" in encoder)
        processor = transformers.LlavaProcessor(images, tokenizer, 8, strategy, TEMPLATE, "<image>", extra)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **shared | config | settings))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "position_embedding" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load_with_processor(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False), AutoProcessor.from_pretrained(folder, backend="pil")


def encoded(image, form="PNG", **options):
    image.save(content := io.BytesIO(), form, **options)
    return content.getvalue()


def image_part(content, **more):
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    return {"type": "image_url", "image_url": {"url": url, **more}}


def picture(seed=0, size=(90, 70), **more):
    return image_part(encoded(drawn_picture(*size, seed)), **more)


def chat(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": each} if type(each) is str else each for each in parts]}
    ]


def inputs_of(processor, messages, **options):
    """By transformers alone, from the same data URLs."""

    def theirs(part):
        return {"type": "image", "url": part["image_url"]["url"]} if part["type"] == "image_url" else part

    messages = [{**message, "content": list(map(theirs, message["content"]))} for message in messages]
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
