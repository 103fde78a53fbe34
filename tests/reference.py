"""LazyLLM written the slow, plain way: a token at a time, with lists and dictionaries. It shares no product code."""

import math
from decimal import Decimal

import torch


class Reference:
    def __init__(self, model, cuts, prompt):
        self.model = model
        self.keep_after = {cut["layer"]: math.ceil(Decimal(str(cut["keep"])) * len(prompt)) for cut in cuts}
        self.prompt_length = len(prompt)
        self.depth, self.aux = [], []
        self.cache = [{} for _ in model.model.layers]
        self.computed = []  # for each step, for each layer, the tokens computed
        self.logits = [self.step(prompt)]

    def generate(self, count):
        tokens = [int(self.logits[-1].argmax())]
        while len(tokens) < count:
            self.logits.append(self.step(tokens[-1:]))
            tokens.append(int(self.logits[-1].argmax()))
        return tokens

    def step(self, token_ids):
        for token_id in token_ids:
            self.depth.append(0)
            self.aux.append(self.model.model.embed_tokens.weight[token_id])
        selected = list(range(len(self.depth)))
        self.computed.append([])
        for layer in range(len(self.cache)):
            assert all(self.depth[token] >= layer for token in selected)
            todo = [token for token in selected if self.depth[token] == layer]
            self.computed[-1].append(todo)
            for token in todo:
                attention = self.pass_layer(layer, token, [other for other in selected if other <= token])
            if layer in self.keep_after:
                score = dict(zip(selected, attention.mean(0).tolist(), strict=True))  # The newest token came last.
                others = [token for token in selected if token < self.prompt_length - 1]
                best = sorted(others, key=lambda token: (-score[token], token))[: self.keep_after[layer] - 1]
                selected = sorted(best) + list(range(self.prompt_length - 1, len(self.depth)))
        return self.model.lm_head(self.model.model.norm(self.aux[-1])).numpy()

    def pass_layer(self, index, token, visible):
        layer, state = self.model.model.layers[index], self.aux[token]
        attention, size = layer.self_attn, layer.self_attn.head_dim
        cos, sin = (part[0, 0] for part in self.model.model.rotary_emb(state, torch.tensor([[token]])))

        def rotated(heads):
            return heads * cos + torch.cat([-heads[:, size // 2 :], heads[:, : size // 2]], 1) * sin

        normed = layer.input_layernorm(state)
        query = rotated(attention.q_proj(normed).view(-1, size))
        self.cache[index][token] = (
            rotated(attention.k_proj(normed).view(-1, size)),
            attention.v_proj(normed).view(-1, size),
        )
        keys, values = (
            torch.stack([self.cache[index][other][part] for other in visible]).repeat_interleave(
                attention.num_key_value_groups, 1
            )
            for part in (0, 1)
        )
        probabilities = (torch.einsum("hd,thd->ht", query, keys) / math.sqrt(size)).softmax(1)
        state = state + attention.o_proj(torch.einsum("ht,thd->hd", probabilities, values).flatten())
        self.aux[token] = state + layer.mlp(layer.post_attention_layernorm(state))
        self.depth[token] += 1
        return probabilities
