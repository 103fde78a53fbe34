"""LazyLLM written the slow, plain way: a token at a time, with lists and dictionaries. It shares no product code."""

import math
from collections import Counter
from decimal import Decimal
from unittest.mock import patch

import torch
from transformers import AttentionInterface


class Reference:
    def __init__(self, model, policy, prompt, spellings=None):
        self.model = model
        self.policy = policy = policy if isinstance(policy, dict) else {"cuts": policy}
        self.prompt_length = length = len(prompt)
        self.spellings = spellings
        self.droppable = range(length)[policy.get("protect_first", 0) : -max(1, policy.get("protect_last", 1))]
        self.places_after, left = {}, len(self.droppable)
        for cut in policy["cuts"] if length >= policy.get("min_prompt_tokens", 0) else []:
            counted = min(length, int((length * (policy.get("taper_from") or length)) ** 0.5))
            kept = max(math.ceil(Decimal(str(cut["keep"])) * counted), policy.get("min_keep", 0))
            places = max(0, kept - (length - len(self.droppable)))
            if places < left:
                self.places_after[cut["layer"]] = left = places
        self.attention = {}  # (layer, token) -> for each head, {token seen: probability}
        self.depth, self.aux = [], []
        self.cache = [{} for _ in range(model.config.num_hidden_layers)]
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
            self.aux.append(self.embed(token_id, len(self.aux)))
        selected = list(range(len(self.depth)))
        self.computed.append([])
        for layer in range(len(self.cache)):
            assert all(self.depth[token] >= layer for token in selected)
            todo = [token for token in selected if self.depth[token] == layer]
            self.computed[-1].append(todo)
            for token in todo:
                visible = [other for other in selected if other <= token]
                rows = self.pass_layer(layer, token, visible).tolist()
                self.attention[layer, token] = [dict(zip(visible, row, strict=True)) for row in rows]
            if layer in self.places_after:
                selected = self.cut(layer, selected)
        return self.head(self.aux[-1]).numpy()

    def embed(self, token_id, position):
        return self.model.model.embed_tokens.weight[token_id]

    def head(self, state):
        return self.model.lm_head(self.model.model.norm(state))

    def cut(self, layer, selected):
        score = dict.fromkeys(range(self.prompt_length), 0.0)
        for scorer in self.policy.get("scorers") or [{}]:
            raw = self.overlap(scorer["window"]) if scorer.get("kind") == "overlap" else self.attended(scorer, layer)
            total, half = sum(raw[token] for token in self.droppable), scorer.get("pool", 1) // 2
            for token in self.droppable if total else []:
                for distance in range(-half, half + 1):
                    if (other := token + scorer.get("shift", 0) + distance) in score:
                        share = (half + 1 - abs(distance)) / (half + 1) ** 2
                        score[other] += scorer.get("weight", 1) * share * raw[token] / total
        ranked = sorted(set(selected) & set(self.droppable), key=lambda token: (-round(score[token], 12), token))
        budget = self.policy.get("revive")
        if budget is None or len(self.computed) == 1:
            kept = ranked[: self.places_after[layer]]
        else:
            waiting = [token for token in ranked if self.depth[token] == layer + 1]
            wanted = any(token in waiting for token in ranked[: math.ceil(budget / 8)])
            kept = [token for token in ranked if token not in waiting] + (waiting[:budget] if wanted else [])
        return sorted(kept + [token for token in selected if token not in self.droppable])

    def attended(self, scorer, cut_layer):
        window, raw = scorer.get("window", 1), Counter()
        if window > 1 and len(self.computed) > 1:  # What the prefill knew at its last cut stands.
            cut_layer = max((layer for layer in self.places_after if layer + 1 < len(self.cache)), default=0)
        every_head = [(cut_layer, head) for head in range(len(self.attention[cut_layer, self.prompt_length - 1]))]
        for layer, head in scorer.get("heads") or every_head:
            if layer <= cut_layer:
                asking = self.computed[0][layer][-window:] if window > 1 else [len(self.depth) - 1]
                for token in asking:
                    raw.update({other: p / len(asking) for other, p in self.attention[layer, token][head].items()})
        return raw

    def overlap(self, window):
        owners = [token for token, spelling in enumerate(self.spellings) for _ in spelling]
        text, raw = "".join(self.spellings), Counter()
        split = sum(owner < self.prompt_length - window for owner in owners)
        for run in {text[start : start + 5] for start in range(split, len(text) - 4)}:
            ends = [start + 4 for start in range(split - 4) if text[start : start + 5] == run]
            for end in ends:
                raw[owners[end]] += 1 / len(ends)
        return raw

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


class AnyFamilyReference(Reference):
    """Runs the whole model on one token, and swaps the state that goes into or out of the layer in question."""

    def __init__(self, model, *arguments):
        count = model.config.num_hidden_layers
        self.layers = next(
            each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == count
        )
        self.calls = {}  # position -> for each layer, its arguments
        super().__init__(model, *arguments)

    def whole_model(self, token_id, position, hooks):
        inputs = {"input_ids": torch.tensor([[token_id]]), "position_ids": torch.tensor([[position]])}
        logits = self.model(**inputs, use_cache=False).logits[0, 0]
        for hook in hooks:
            hook.remove()
        return logits

    def embed(self, token_id, position):
        calls = self.calls[position] = []

        def record(layer, arguments, options):
            calls.append((arguments, options))

        hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in self.layers]
        self.whole_model(token_id, position, hooks)
        return calls[0][0][0][0, 0]

    def head(self, state):
        def swap(layer, arguments, output):
            return (state[None, None], *output[1:]) if isinstance(output, tuple) else state[None, None]

        return self.whole_model(0, 0, [self.layers[-1].register_forward_hook(swap)])

    def recur(self, index, token, visible):
        """It has no state: the layer starts afresh on all the tokens that have reached it."""
        self.cache[index][token] = self.aux[token]
        assert visible == [*self.cache[index]]
        self.aux[token] = self.layers[index](torch.stack([*self.cache[index].values()])[None], None)[0, -1]
        self.depth[token] += 1
        return torch.empty(0)

    def pass_layer(self, index, token, visible):
        if any(isinstance(each, torch.nn.Conv1d) for each in self.layers[index].modules()):
            return self.recur(index, token, visible)
        found = []

        def attend(query, key, value, mask, scaling=None, softcap=None, sliding_window=None, s_aux=None, **_):
            self.cache[index][token] = key[0, :, 0], value[0, :, 0]
            keys, values = (
                torch.stack([self.cache[index][other][part] for other in visible]).repeat_interleave(
                    query.shape[1] // key.shape[1], 1
                )
                for part in (0, 1)
            )
            logits = torch.einsum("hd,thd->ht", query[0, :, 0], keys) * (scaling or query.shape[-1] ** -0.5)
            logits = softcap * torch.tanh(logits / softcap) if softcap else logits
            logits[:, [token - other >= (sliding_window or math.inf) for other in visible]] = -math.inf
            sinks = torch.full((len(logits),), -math.inf) if s_aux is None else s_aux
            found.append(torch.cat([logits, sinks[:, None]], 1).softmax(1)[:, :-1])
            return torch.einsum("ht,thd->hd", found[0], values)[None, None]

        AttentionInterface.register("reference", lambda _, *given, **options: (attend(*given, **options), None))
        (_, *arguments), options = self.calls[token][index]
        with patch.object(self.model.config, "_attn_implementation_internal", "reference"):
            output = self.layers[index](self.aux[token][None, None], *arguments, **options)
        self.aux[token] = (output[0] if isinstance(output, tuple) else output)[0, 0]
        self.depth[token] += 1
        return found[0]
