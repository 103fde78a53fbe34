"""A language model from a decoder that transformers has only inside a multimodal model."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput


class HeadedDecoder(PreTrainedModel):
    base_model_prefix = "model"

    def __init__(self, config: PreTrainedConfig, **options: Any) -> None:
        decoder = AutoModel.from_config(config, **options)
        super().__init__(decoder.config)
        self.model = decoder
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=decoder.dtype)
        if config.tie_word_embeddings:
            self.lm_head.weight = decoder.get_input_embeddings().weight

    def forward(self, input_ids: Tensor, logits_to_keep: int = 0, **options: Any) -> ModelOutput:
        output = self.model(input_ids=input_ids, **options)
        cache = output.get("cache", output.get("past_key_values"))  # It was renamed.
        return ModelOutput(logits=self.lm_head(output[0][:, -logits_to_keep:]), past_key_values=cache)
