"""CritiPrefill and Superposition Prompting the slow way: transformers' whole forward pass, under explicit masks."""

import math
from unittest.mock import patch

import torch
from transformers import AttentionInterface


def masked_logits(model, token_ids, positions, visible):
    """[tokens, vocab]. `visible(layer, query, key, window)` gives bool [heads or 1, tokens, tokens]."""
    positions, layers = torch.tensor(positions, dtype=torch.float32), iter(range(model.config.num_hidden_layers))

    def attend(module, query, key, value, mask, scaling=None, softcap=None, sliding_window=None, s_aux=None, **_):
        seen = visible(next(layers), query[0], key[0], sliding_window)
        seen = seen & (positions[:, None] - positions < (sliding_window or math.inf))
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        logits = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        logits = logits.masked_fill(~seen, -math.inf)
        kept = 1 if s_aux is None else torch.sigmoid(logits.logsumexp(-1, keepdim=True) - s_aux[:, None, None])
        return (kept * logits.softmax(-1) @ value).transpose(1, 2), None

    AttentionInterface.register("masked", attend)
    given = positions.long() if model.config.model_type in ("gpt2", "gptj") else positions
    with patch.object(model.config, "_attn_implementation_internal", "masked"):
        return model(torch.tensor([token_ids]), position_ids=given[None], use_cache=False).logits[0]


class CritiPrefillMasks:
    """With `cut`, a pair of a layer and the tokens kept after it, the others are hidden from the deeper layers."""

    def __init__(self, settings, prompt_length, cut=None, protect_first=0, asking=1):
        self.settings, self.prompt_length, self.cut = settings, prompt_length, cut
        self.protect_first, self.asking = protect_first, asking
        self.before = {}

    def __call__(self, layer, query, key, window):
        segment, block, budget, threshold, blend = (
            self.settings[name] for name in ("segment", "block", "budget", "threshold", "blend")
        )
        heads, length, _ = query.shape
        group, tokens = heads // len(key), list(range(self.prompt_length))
        seen = torch.ones(heads, length, length).tril().bool()
        if self.cut and layer > self.cut[0]:
            seen[:, :, [token for token in tokens if token not in self.cut[1]]] = False
            seen |= torch.eye(length).bool()
            tokens = self.cut[1]
        for start in range(0, len(tokens), segment):
            stop = start + segment
            if layer == 0 or window or stop <= threshold or stop > len(tokens) - self.asking or start == 0:
                continue
            blocks = [tokens[first : first + block] for first in range(0, start, block)]
            for kv_head in range(len(key)):
                own = range(kv_head * group, (kv_head + 1) * group)
                scores = [
                    sum(criticality(query[head, tokens[start:stop]], key[kv_head, each]) for head in own) / group
                    for each in blocks
                ]
                shares, place = torch.stack(scores).softmax(0), (len(tokens), start, kv_head)
                if place in self.before:
                    shares = blend * shares + (1 - blend) * self.before[place]
                self.before[place] = shares
                ranked = sorted(range(len(blocks)), key=lambda i: (i * block >= self.protect_first, -shares[i]))
                hidden = [token for index in ranked[budget // block :] for token in blocks[index]]
                for head in own:
                    for token in tokens[start:stop]:
                        seen[head, token, hidden] = False
        return seen


def criticality(queries, keys):
    (q_min, q_max), (k_min, k_max) = queries.double().aminmax(dim=0), keys.double().aminmax(dim=0)
    return max((q_max @ k_max + q_min @ k_max) / 2, (q_max @ k_min + q_min @ k_min) / 2)


def superposed(model, opening, documents, question, closing, top_k, steps, saliency):
    """The chosen documents, and each greedy step's logits. `saliency` takes a path's index and log-probabilities."""
    extent = len(documents) / sum(1 / len(document) for document in documents)
    token_ids, positions, owners = list(opening), list(range(len(opening))), [None] * len(opening)
    for index, document in enumerate(documents):
        token_ids += document + question
        positions += [len(opening) + place * extent / len(document) for place in range(len(document))]
        positions += [len(opening) + extent + place for place in range(len(question))]
        owners += [index] * (len(document) + len(question))

    def run(chosen):
        def sees(row, column):
            joined = owners[row] == "answer" and owners[column] in chosen
            return column <= row and (owners[column] in (None, owners[row]) or joined)

        seen = torch.tensor([[sees(row, column) for column in range(len(owners))] for row in range(len(owners))])
        return masked_logits(model, token_ids, positions, lambda *_: seen)

    predicted, scores = run([]).log_softmax(-1), []
    for index, document in enumerate(documents):
        rows = [row for row, owner in enumerate(owners) if owner == index]
        found = [float(predicted[row - 1, token_ids[row]]) for row in rows]
        scores.append(saliency(index, found[1 : len(document)], found[len(document) + 1 :]))
    chosen, new, logits = sorted(range(len(documents)), key=lambda index: -scores[index])[:top_k], closing, []
    for _ in range(steps):
        token_ids += new
        positions += [positions[-1] + 1 + place for place in range(len(new))]
        owners += ["answer"] * len(new)
        logits.append(run(chosen)[-1].numpy())
        new = [int(logits[-1].argmax())]
    return chosen, logits
