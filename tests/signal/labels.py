"""Label each patient by a short training run, with no use of `diagnose`.

Each model is to learn random labels for its batch. Its start is sick if the first loss is over
three times that of guessing, if some kernel is still zero after training, or if no learning rate
of plain SGD with momentum removes a fifth of the loss of guessing in 200 steps. Some models
can memorize so small a batch in spite of a fault; `DIRECT` measures that fault itself.
"""

import jax
import numpy as np
import optax

from tests.signal.patients import CLASSES, PATIENTS

STEPS, RATES = 200, (0.0003, 0.003, 0.03)


def alike(x):
    """The mean cosine between a sequence's tokens."""
    x = x / np.linalg.norm(x, axis=-1, keepdims=True)
    return (x @ x.mT).mean()


# From each module's first output, and the trained parameters.
DIRECT = {
    "tanh with std 3": lambda seen, _: (abs(np.tanh(seen("Dense_3"))) > 0.99).mean() > 0.9,
    "sigmoids on raw frames": lambda seen, _: (
        (abs(np.tanh(seen("Dense_0") / 2)) > 0.99).mean() > 0.9
    ),
    "24 post-norm blocks": lambda seen, _: alike(seen("LayerNorm_0")) > 0.999,
    "constant kernels": lambda _, trained: (
        np.ptp(trained["Dense_1"]["kernel"], axis=1).max() < 1e-6
    ),
}


def train(patient):
    """The first loss and the best last one over that of guessing, and the trained parameters."""
    model, variables = patient.start()

    def logits(params):
        return jax.tree.leaves(model.apply({"params": params}, patient.x))[0]

    shape = jax.eval_shape(logits, variables["params"]).shape
    rng = np.random.default_rng(1)
    is_text = jax.tree.leaves(patient.x)[0].dtype.kind == "i"
    labels = (
        rng.integers(CLASSES, size=50)[patient.x]
        if is_text
        else rng.integers(CLASSES, size=shape[:-1])
    )
    shares = np.unique(labels, return_counts=True)[1] / labels.size
    guessing = -(shares * np.log(shares)).sum()

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(logits(params), labels).mean()

    @jax.jit
    def run(params, rate):
        optimizer = optax.sgd(rate, 0.9)

        def step(pair, _):
            value, gradients = jax.value_and_grad(loss)(pair[0])
            updates, state = optimizer.update(gradients, pair[1])
            return (optax.apply_updates(pair[0], updates), state), value

        (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)
        return (losses[0], losses[-1]), params

    losses, trained = zip(*(run(variables["params"], rate) for rate in RATES), strict=True)
    best = np.nan_to_num(np.array(losses)[:, 1], nan=np.inf).min()
    return losses[0][0] / np.log(shape[-1]), best / guessing, trained[1]


def measured(name, trained):
    model, variables = PATIENTS[name].start()
    seen = model.apply(variables, PATIENTS[name].x, capture_intermediates=True)[1]["intermediates"]
    return DIRECT[name](lambda module: np.asarray(seen[module]["__call__"][0]), trained)


if __name__ == "__main__":
    wrong = []
    for name, patient in PATIENTS.items():
        first, last, trained = train(patient)
        leaves = jax.tree.leaves_with_path(trained)
        is_stuck = any(at[-1].key == "kernel" and not x.any() for at, x in leaves)
        is_sick = not first < 3 or is_stuck or not last < 0.8
        is_sick = is_sick or (name in DIRECT and measured(name, trained))
        wrong += [name] if is_sick != bool(patient.kind) else []
        label = "sick" if is_sick else "healthy"
        print(
            f"{name:34} {label:8} first {first:8.3g}  last {last:8.3g}  stuck {is_stuck}",
            flush=True,
        )
    raise SystemExit(f"Labelled otherwise in patients.py: {wrong}" if wrong else 0)
