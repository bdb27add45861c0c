"""A deliberately naive GRPO step: padded tensors, a sequence at a time, plain autograd, no code of the package."""

import copy

import torch
from torch.nn.functional import pad


def masked_mean(values, mask):
    return (values * mask).sum() / (mask.sum() + 1e-8)


def whiten(values, mask):
    mean, count = masked_mean(values, mask), mask.sum()
    return (values - mean) / (masked_mean((values - mean) ** 2, mask) * count / (count - 1) + 1e-8).sqrt()


def kl(logprobs, ref, form):
    k = logprobs - ref
    y = (-k).clamp(-20, 20)
    k3 = (y.exp() - y - 1).clamp(-10, 10)
    forms = {"kl": k, "k1": k, "abs": k.abs(), "mse": k**2 / 2, "k2": k**2 / 2, "low_var_kl": k3, "k3": k3}
    value = forms[form.rstrip("+")]
    return k**2 / 2 - (k**2 / 2).detach() + value.detach() if form.endswith("+") else value


def aggregate(values, mask, mode, scale):
    sums, count = (values * mask).sum(-1), len(values)
    return {
        "token-mean": sums.sum() / mask.sum(),
        "seq-mean-token-sum": sums.sum() / count,
        "seq-mean-token-mean": (sums / (mask.sum(-1) + 1e-8)).sum() / count,
        "seq-mean-token-sum-norm": sums.sum() / (count * scale),
    }[mode]


def correct(x, mask, settings):
    """Importance weights, and the mask after rejection."""
    weights, total = torch.ones_like(x), (x * mask).sum(-1, keepdim=True)
    if settings.rollout_is:
        exponent = x if settings.rollout_is == "token" else total.expand_as(x)
        exponent = exponent / mask.sum(-1, keepdim=True) if settings.rollout_is == "geometric" else exponent
        weights = exponent.clamp(-20, 20).exp().clamp(max=settings.rollout_is_threshold)
    if settings.rollout_is_batch_normalize:
        weights = weights / (masked_mean(weights, mask) if settings.rollout_is == "token" else weights.mean())
    kept = mask
    for rule, bound in zip(
        *((text or "").split(",") for text in (settings.rollout_rs, settings.rollout_rs_threshold)), strict=True
    ):
        if rule:
            k = {"1": -x, "2": x**2 / 2, "3": x.exp() - 1 - x}[rule[-1]] * mask
            sums = k.sum(-1, keepdim=True)
            value = {
                "token": k,
                "seq_sum": sums,
                "seq_mean": sums / mask.sum(-1, keepdim=True),
                "seq_max": k.amax(-1, True),
            }[rule[:-3]]
            *low, high = map(float, bound.split("_"))
            if rule[-1] == "1":
                kept = kept * (value.exp() >= (low[0] if low else 1 / high)) * (value.exp() <= high)
            else:
                kept = kept * (value <= high)
    return weights, kept


class Oracle:
    """`groups` is a list of `(prompt ids, [(response ids, score), ...], greedy score)`.

    Prompt ids with images have an attribute `model_inputs`: the rest of what the stock processor gave.
    """

    def __init__(self, model, reference, config, groups, engine_noise=0.0, rollout=None):
        self.model, self.config, self.width = model.eval(), config, config.data.max_response_length
        self.rows = [(prompt, ids) for prompt, responses, _ in groups for ids, _ in responses]
        self.group_of = torch.tensor([g for g, (_, responses, _) in enumerate(groups) for _ in responses])
        self.mask = torch.stack([pad(torch.ones(len(ids)), (0, self.width - len(ids))) for _, ids in self.rows])
        everything = range(len(self.rows))
        with torch.no_grad():
            self.old, self.ref = self.forward(model, everything)[0], self.forward(reference.eval(), everything)[0]
        self.rollout = self.old + engine_noise * torch.randn(self.old.shape, generator=torch.Generator().manual_seed(0))
        self.rollout = self.rollout if rollout is None else rollout
        self.weights, self.bypasses = torch.ones_like(self.old), config.algorithm.rollout_correction.bypass_mode
        if self.bypasses:
            self.old = self.rollout
        else:
            self.weights, self.mask = correct(self.old - self.rollout, self.mask, config.algorithm.rollout_correction)
        rewards = torch.zeros_like(self.mask, dtype=torch.float64)
        for row, (ids, score) in enumerate(response for _, responses, _ in groups for response in responses):
            rewards[row, len(ids) - 1] = score
        if config.algorithm.use_kl_in_reward:
            rewards -= (
                config.algorithm.kl_ctrl.kl_coef * self.mask * kl(self.old, self.ref, config.algorithm.kl_penalty)
            )
        greedy = torch.tensor([group[2] for group in groups], dtype=torch.float64)[self.group_of]
        # Rounding aside: equal scores must give exactly 0, or their tokens would count as clipped.
        self.advantages = (self.estimate(rewards, greedy) * self.mask).round(decimals=9).float()

    def forward(self, model, rows):
        logprobs, entropies = [], []
        for prompt, ids in (self.rows[row] for row in rows):
            inputs = {"input_ids": torch.tensor([[*prompt, *ids[:-1]]]), **getattr(prompt, "model_inputs", {})}
            if "mm_token_type_ids" in inputs:
                inputs["mm_token_type_ids"] = pad(inputs["mm_token_type_ids"], (0, len(ids) - 1))
                model.base_model.rope_deltas = None  # Qwen would shift a text row by the last image's amount
            logits = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 :]
            logits = logits / self.config.rollout.temperature
            logprobs.append(pad(logits.log_softmax(-1)[range(len(ids)), ids], (0, self.width - len(ids))))
            entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
            entropies.append(pad(entropy, (0, self.width - len(ids))))
        return torch.stack(logprobs), torch.stack(entropies)

    def estimate(self, rewards, greedy):
        algorithm, totals = self.config.algorithm, rewards.sum(-1)
        peers = [totals[self.group_of == group] for group in self.group_of]
        centered = (totals - torch.stack([group.mean() for group in peers]))[:, None].expand_as(rewards)
        if algorithm.adv_estimator == "grpo":
            std = torch.stack([group.std() for group in peers])[:, None]
            return centered / (std + 1e-6) if algorithm.norm_adv_by_std_in_grpo else centered
        if algorithm.adv_estimator == "gpg":
            return centered * len(totals) / totals.count_nonzero().clamp(min=1)
        if algorithm.adv_estimator == "rloo":
            return centered * torch.tensor([len(group) / (len(group) - 1) for group in peers])[:, None]
        if algorithm.adv_estimator == "reinforce_plus_plus_baseline":
            return whiten(centered, self.mask)
        if algorithm.adv_estimator == "remax":
            return (rewards * self.mask).flip(-1).cumsum(-1).flip(-1) - greedy[:, None]
        returns, running = torch.zeros_like(rewards), 0
        for t in reversed(range(self.width)):
            returns[:, t] = rewards[:, t] + algorithm.gamma * running
            running = returns[:, t] * self.mask[:, t]
        return whiten(returns, self.mask)

    def loss(self, model, groups):
        """Of one mini-batch, with its metrics."""
        actor, mode = self.config.actor, self.config.actor.policy_loss.loss_mode
        rows = [row for row, group in enumerate(self.group_of.tolist()) if group in groups]
        mask, old, advantages = self.mask[rows], self.old[rows], self.advantages[rows]
        logprobs, entropies = self.forward(model, rows)
        weights, correction = self.weights[rows], self.config.algorithm.rollout_correction
        if self.bypasses:
            weights, mask = correct(logprobs.detach() - old, mask, correction)
            mode, weights = ("reinforce", weights) if correction.loss_type == "reinforce" else ("vanilla", 1)
        low, high, scale = 1 - actor.clip_ratio_low, 1 + actor.clip_ratio_high, actor.loss_scale_factor or self.width

        difference = (logprobs - old).clamp(-20, 20)
        ratio = difference.exp()
        if mode == "gspo":
            mean = ((logprobs - old) * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
            ratio = (mean.detach() + logprobs - logprobs.detach()).clamp(max=10).exp()
        plain, clipped = -advantages * ratio, -advantages * ratio.clamp(low, high)
        losses = torch.maximum(plain, clipped)
        metrics = {
            "actor/ppo_kl": masked_mean(-difference, mask),
            "actor/pg_clipfrac": masked_mean(clipped > plain, mask),
        }
        if mode == "vanilla":
            ceiling = -advantages * actor.clip_ratio_c
            metrics["actor/pg_clipfrac_lower"] = masked_mean((losses > ceiling) & (advantages < 0), mask)
            losses = torch.where(advantages < 0, torch.minimum(losses, ceiling), losses)
        elif mode == "cispo":
            losses = -ratio.clamp(low, high).detach() * advantages * logprobs
        elif mode == "geo_mean":
            sign, bounded = advantages.sign(), difference.clamp(low - 1, high - 1)
            steps = sign * torch.minimum(sign * difference, sign * bounded)
            losses = -advantages * ((steps * mask).sum(-1, True) / mask.sum(-1, True).clamp(min=1)).exp()
        elif mode in ("reinforce", "gpg"):
            losses = -advantages * logprobs
        elif mode == "sapo":
            tau = torch.where(advantages > 0, actor.tau_pos, actor.tau_neg)
            losses = -advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))

        policy_mode = "seq-mean-token-mean" if mode in ("gspo", "sapo", "geo_mean") else actor.loss_agg_mode
        total = metrics["actor/pg_loss"] = aggregate(weights * losses, mask, policy_mode, scale)
        total = total - actor.entropy_coeff * aggregate(entropies, mask, actor.loss_agg_mode, scale)
        if actor.use_kl_loss:
            divergence = kl(logprobs, self.ref[rows], actor.kl_loss_type)
            metrics["actor/kl_loss"] = aggregate(divergence, mask, actor.loss_agg_mode, scale)
            total = total + actor.kl_loss_coef * metrics["actor/kl_loss"]
        return total, {name: float(value.detach()) for name, value in metrics.items()}

    def gradient(self, weights, groups):
        """At `weights`, before clipping, with the metrics."""
        model = copy.deepcopy(self.model)
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
        loss, metrics = self.loss(model, groups)
        loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if name in weights}, metrics

    def train(self, mini_batches, gradients=None):
        """The weights after the step. `gradients`, one set for each update, take the place of its own."""
        model, optim = copy.deepcopy(self.model), self.config.actor.optim
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        adam = torch.optim.AdamW(trained.values(), optim.lr, optim.betas, weight_decay=optim.weight_decay)
        for number, groups in enumerate(mini_batches):
            adam.zero_grad()
            if gradients:
                for name, parameter in trained.items():
                    parameter.grad = gradients[number][name]
            else:
                self.loss(model, groups)[0].backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), optim.clip_grad)
            adam.step()
        return {name: parameter.detach() for name, parameter in trained.items()}


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    flat = [torch.cat([tensors[name].double().flatten() for name in expected]) for tensors in (actual, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())
