"""The manual's rules for an update and a migration as a short NumPy program, which shares no code with the library.

It knows the keys that `test_against_the_manual.py` draws. A new key belongs in both.
"""

import copy
import re

import numpy as np


def value(setting, n, inputs):
    if not isinstance(setting, dict):
        return setting
    if "input" in setting:
        return inputs[setting["input"]] * value(setting["times"], n, inputs)
    share = min(n / setting["transition_steps"], 1)
    return setting["init_value"] + share * (setting["end_value"] - setting["init_value"])


def share_of_peak(rate, n):
    if not isinstance(rate, dict):
        return 1
    if "input" in rate:
        return share_of_peak(rate["times"], n)
    return value(rate, n, {}) / max(rate["init_value"], rate["end_value"])


def counts(average):
    return isinstance(average["decay"], dict) and average["decay"].get("name") in ("uniform_average", "power_ema")


def fits(selector, path):
    return re.fullmatch(selector.get("match", ".*"), path) is not None


def norm(arrays):
    return float(np.sqrt(sum(np.sum(np.square(np.abs(x))) for x in arrays)))


def threshold(seen, mean, variance):
    return mean + 6 * max(np.sqrt(variance), 0.05 * mean)


def observed(seen, mean, variance, new):
    rate = max(0.01, 1 / (seen + 1))
    return [seen + 1, mean + rate * (new - mean), (1 - rate) * (variance + 2 * rate * max(new - mean, 0) ** 2)]


class Reference:
    """`weights` are the params by path. Whatever is missing from the dicts below starts afresh."""

    def __init__(self, config, weights):
        self.config, self.weights = config, {path: np.float64(1) * x for path, x in weights.items()}
        self.step = self.applied = self.consecutive_skips = 0
        self.learners, self.moments, self.slow, self.averages, self.groups = {}, {}, {}, {}, {}
        self.drops, self.outer = {}, {}
        self._fill()

    def rule(self, path):
        return next(rule for rule in self.config["rules"] if fits(rule, path))

    def leaves(self, learner):
        return [path for path in self.weights if self.rule(path).get("learner") == learner]

    def covered(self, average):
        return [path for path in self.weights if fits(average, path) and self.rule(path).get("update") != "none"]

    def _fill(self):
        for name, options in self.config["learners"].items():
            self.learners.setdefault(name, {"clock": self.applied, "updates": 0, "spike": [0, 0.0, 0.0], "spikes": 0})
            for path in self.leaves(name):
                self.moments.setdefault(path, {"count": 0, "m": 0.0, "v": 0.0})
                if "lookahead" in options:
                    self.slow.setdefault(path, self.weights[path])
        for name, average in self.config["averages"].items():
            owners = {self.rule(path).get("learner") for path in self.covered(average)} - {None}
            clock = self.learners[owners.pop()]["clock"] if len(owners) == 1 else self.applied
            clock = self.learners[average["follows"]]["updates"] if "follows" in average else clock
            fresh = {"weight": 1 - average["debias"], "snapshots": 0, "copies": {}}
            state = self.averages[name] = {"t": clock} | fresh | self.averages.get(name, {})
            is_zero = average.get("init") == "zeros" and not self.step
            first = {path: self.weights[path] * (not is_zero) for path in self.covered(average)}
            state["copies"] = {path: state["copies"].get(path, x) for path, x in first.items()}

    def migrate(self, config):
        """To a config with the same learners, whose leaves, lookahead and averages may differ."""
        self._follow()
        old, self.config = copy.copy(self), config
        for name, options in config["learners"].items():
            if self.leaves(name) != old.leaves(name):
                self.learners[name] |= {"spike": [0, 0.0, 0.0], "spikes": 0}
            for path in () if "lookahead" in options else self.leaves(name):
                self.slow.pop(path, None)
        for path in self.weights:
            before, after = (each.config["learners"].get(each.rule(path).get("learner")) for each in (old, self))
            if not (before and after and before["optimizer"]["name"][:4] == after["optimizer"]["name"][:4]):
                self.moments.pop(path, None)
            if not (after and after.get("lookahead", {}).get("momentum")):
                self.outer.pop(path, None)
            if not after:
                self.slow.pop(path, None)
        self.averages = {name: state for name, state in self.averages.items() if name in config["averages"]}
        for name in self.restarted_averages(old.config, config):
            self.averages[name] = {"t": self.averages[name]["t"]}
        self._fill()

    @staticmethod
    def restarted_averages(old, new):
        both = [(name, x) for name, x in new["averages"].items() if name in old["averages"]]
        return [name for name, x in both if x["debias"] and not old["averages"][name]["debias"] and not counts(x)]

    def runs(self, name):
        options, n = self.config["learners"][name], self.learners[name]["clock"]
        return (
            options["start_step"] <= n < options["stop_step"] and (n - options["start_step"]) % options["period"] == 0
        )

    def gradients(self, of_weights, only):
        """Those that `step` takes. `of_weights` gives the direction in which the loss rises."""
        grads, sam = of_weights(self.weights), self.config.get("sam")
        if not sam:
            return grads
        paths = [path for name in only if self.runs(name) for path in self.leaves(name)]
        sizes = {path: abs(self.weights[path]) if sam["adaptive"] else 1 for path in paths}
        factor = sam["rho"] / (norm(sizes[path] * grads[path] for path in paths) or 1)
        return of_weights(self.weights | {x: self.weights[x] + factor * sizes[x] ** 2 * grads[x] for x in paths})

    def call(self, grads, state_updates, only, inputs, weight=1, flush=False):
        """Returns why the call was skipped, or NONE."""
        if self.config.get("accumulate", 1) == 1:
            return self.update(grads, state_updates, only, inputs)
        written = self._allowed(state_updates)
        grads = {path: grads[path] if self.runs(name) else 0 for name in only for path in self.leaves(name)}
        problems = {"GRADIENT": grads.values(), "STATE_UPDATE": written.values()}
        dropped = next((why for why, arrays in problems.items() if not np.isfinite(norm(arrays))), None)
        groups = [self.groups.setdefault(name, []) for name in only]
        for group in () if dropped else groups:
            group.append((weight, grads))
        size = round(value(self.config["accumulate"], self.applied, {}))
        is_full = not dropped and max(map(len, groups)) >= size
        is_ready, drops = is_full or (flush and any(groups)), max(self.drops.get(name, 0) for name in only)
        if is_ready or not dropped:
            self.consecutive_skips = max(self.consecutive_skips - drops, 0)
        self.drops |= {name: 0 if is_ready or not dropped else self.drops.get(name, 0) + 1 for name in only}
        if is_ready:
            means = {}
            for name in only:
                means |= self._means(name)
                del self.groups[name]
            reason = self.update(means, {} if dropped else written, only, inputs)
            return dropped or reason
        self.step, self.consecutive_skips = self.step + 1, self.consecutive_skips + bool(dropped)
        self._follow()
        self._write({} if dropped or self._is_doomed(only, size) else written)
        return dropped or "NONE"

    def _allowed(self, state_updates):
        return {
            path: x for path, x in state_updates.items() if self.rule(path).get("update", "all") in ("all", "state")
        }

    def _write(self, written):
        self.weights |= written
        self.slow |= {path: x for path, x in written.items() if path in self.slow}

    def update(self, grads, state_updates, only, inputs):
        self.inputs = self.config["inputs"] | inputs
        self._follow()
        norms = {name: norm(grads[path] for path in self.leaves(name)) for name in only if self.runs(name)}
        written = self._allowed(state_updates)
        reason = self._verdict(norms, written)
        self.step += 1
        self.consecutive_skips = 0 if reason == "NONE" else self.consecutive_skips + 1
        if reason != "NONE":
            return reason
        total = norm(norms.values())
        clip = min(1, value(self.config["clip_global_norm"], self.applied, self.inputs) / total) if total else 1
        for name, own in norms.items():
            limit = self.config["learners"][name]["clip_global_norm"]
            self._observe(self.learners[name], own)
            self._run(name, grads, clip * (min(1, limit / (clip * own)) if own else 1))
        for name in only:
            self.learners[name]["clock"] += 1
        self._write(written)
        for name, average in self.config["averages"].items():
            owners = {self.rule(path).get("learner") for path in self.covered(average)} - {None}
            if average["follows"] in norms if "follows" in average else not owners or owners & {*only}:
                self._average(average, self.averages[name])
        self.applied += 1
        return reason

    def _follow(self):
        """Copies follow the weights until the first update: the run's for averages, and their learner's otherwise."""
        for name, average in self.config["averages"].items():
            if not self.applied and average.get("init") != "zeros":
                self.averages[name]["copies"] = {path: self.weights[path] for path in self.covered(average)}
        for path in self.slow:
            if not self.learners[self.rule(path)["learner"]]["updates"]:
                self.slow[path] = self.weights[path]

    def _verdict(self, norms, written):
        skip, total, spiking = self.config["skip"], norm(norms.values()), False
        if not np.isfinite(total):
            return "GRADIENT"
        for name, own in norms.items():
            if self._is_spike(self.learners[name], own):
                spiking = True
                self.learners[name]["spikes"] += 1
        if not all(np.isfinite(x).all() for x in written.values()):
            return "STATE_UPDATE"
        return "NORM" if total > skip["max_norm"] else "SPIKE" if spiking else "NONE"

    def _is_high(self, state, own):
        spike, (seen, mean, _) = self.config["skip"].get("spike"), state["spike"]
        return bool(spike) and seen >= spike["warmup_steps"] and mean != 0 and own > threshold(*state["spike"])

    def _is_spike(self, state, own):
        return self._is_high(state, own) and state["spikes"] < self.config["skip"]["spike"]["patience"]

    def _observe(self, state, own):
        if own == 0:
            return
        statistics = state["spike"]
        if self._is_high(state, own):
            statistics = [0, 0.0, 0.0]
        elif state["spikes"]:
            seen = max(state["updates"], self.config["skip"]["spike"]["warmup_steps"])
            statistics = observed(seen, *statistics[1:], threshold(*statistics))
        if statistics[1]:
            own = min(own, max(threshold(*statistics), 11 * statistics[1]))
        state["spike"], state["spikes"] = observed(*statistics, own), 0

    def _is_doomed(self, only, size):
        """Whether the calls so far are enough to have their group skipped."""
        filled, norms = max(len(self.groups[name]) for name in only) / size, {}
        for name in filter(self.runs, only):
            norms[name] = filled * norm(self._means(name).values())
        is_spike = any(self._is_spike(self.learners[name], own) for name, own in norms.items())
        return is_spike or norm(norms.values()) > self.config["skip"]["max_norm"]

    def _means(self, name):
        calls = self.groups[name]
        return {x: sum(w * g[x] for w, g in calls) / (sum(w for w, _ in calls) or 1) for x in self.leaves(name)}

    def _run(self, name, grads, clip):
        options, state = self.config["learners"][name], self.learners[name]
        optimizer, n = options["optimizer"], state["clock"]
        state["updates"] += 1
        for path in self.leaves(name):
            g, own = clip * grads[path], self.moments[path]
            own["count"] += 1
            if optimizer["name"] == "sgd":
                direction = own["m"] = g + optimizer["momentum"] * own["m"]
            else:
                own["m"], own["v"] = 0.9 * own["m"] + 0.1 * g, 0.999 * own["v"] + 0.001 * abs(g) ** 2
                size = np.sqrt(own["v"] / (1 - 0.999 ** own["count"]))
                direction = own["m"] / (1 - 0.9 ** own["count"]) / (size + 1e-8)
                if optimizer["name"] == "adamw" and fits(optimizer["mask"], path):
                    direction = direction + optimizer["weight_decay"] * self.weights[path]
            scales = [value(each["scale"], n, self.inputs) for each in self.config["lr_scales"] if fits(each, path)]
            weight = (
                self.weights[path] - np.prod(scales) * value(optimizer["learning_rate"], n, self.inputs) * direction
            )
            decay, lookahead = options.get("independent_decay"), options.get("lookahead")
            if decay and fits(decay, path):
                inwards = np.real((weight - self.weights[path]) * np.conj(self.weights[path])) < 0
                share = decay["rate"] * share_of_peak(optimizer["learning_rate"], n)
                weight = weight - share * self.weights[path] * (inwards if decay["cautious"] else 1)
            if lookahead and state["updates"] % lookahead["period"] == 0:
                lag, momentum = self.slow[path] - weight, lookahead.get("momentum", 0)
                self.outer[path] = momentum * self.outer.get(path, 0) + lag if momentum else 0
                slow = self.slow[path] - lookahead["step_size"] * (lag + momentum * self.outer[path])
                self.slow[path] = self._constrained(path, slow, n)
                weight = slow if lookahead["sync"] else weight
            self.weights[path] = self._constrained(path, weight, n)

    def _constrained(self, path, weight, n):
        for constraint in (each for each in self.config["constraints"] if fits(each, path)):
            if constraint["name"] == "clip":
                weight = np.minimum(weight, value(constraint["max"], n, self.inputs))
            else:
                factor = value(constraint["norm"], n, self.inputs) / norm([weight])
                weight = weight * (factor if constraint["name"] == "unit_norm" else min(1, factor))
        return weight

    def _average(self, average, state):
        state["t"] += 1
        if state["t"] < average["start_step"] and average.get("before_start") != "hold":
            state["copies"] = {path: self.weights[path] for path in state["copies"]}
            state["weight"], state["snapshots"] = 1 - average["debias"], 0
        elif state["t"] >= average["start_step"] and state["t"] % average["period"] == 0:
            state["snapshots"] += 1
            if counts(average):
                share = 1 - (1 - 1 / state["snapshots"]) ** (average["decay"].get("exponent", 0) + 1)
            else:
                share = 1 - value(average["decay"], state["t"] - 1, self.inputs)
                state["weight"] += share * (1 - state["weight"])
                share /= state["weight"] if average["debias"] else 1
            for path, old in state["copies"].items():
                state["copies"][path] = old + share * (self.weights[path] - old)

    def evaluation_weights(self, average=None):
        self._follow()
        return self.weights | (self.slow if average is None else self.averages[average]["copies"])
