"""The three callbacks: each is a feature that Lightning, `attach` and `Loop` can all run."""

from ppl_callbacks.alarms.feature import Alarms
from ppl_callbacks.hosts.lightning import LightningCallback
from ppl_callbacks.monitor.feature import Monitor
from ppl_callbacks.step_zero.feature import StepZero


class StepZeroCheck(StepZero, LightningCallback):
    """Judges the first training batch, over all ranks, before the optimizer steps.

    It prints one report, keeps it as `.report`, and raises `StepZeroError` for a proved fault.
    What that batch cannot show is looked for again on the next few.

    >>> Trainer(callbacks=[StepZeroCheck(tokenizer="openai-community/gpt2")])  # doctest: +SKIP

    Args:
        tokenizer: A transformers tokenizer or its name. It gives the special ids, the chat
            template, and the size that the head should have.
        vocab_size: V, for a step that shows only a scalar loss.
        weights: "fresh" makes a leak an error, "pretrained" expects a low loss, "auto" infers.
        on_error: "warn" reports an error and lets the run go on.
        ignore: Codes to silence.
        show_text: Print the first row's text, not just its counts. W&B uploads the console.
    """


class PerplexityMonitor(Monitor, LightningCallback):
    """Logs `nll`, `ppl`, `bits_per_token`, `vocab_share` and `tokens` for training, validation
    and test, from the step's own loss. docs/figures.md lists every key.

    >>> Trainer(callbacks=[PerplexityMonitor(), EarlyStopping("val/ppl")])  # doctest: +SKIP

    Args:
        tokenizer: A transformers tokenizer or its name. It adds `bits_per_byte`, `bits_per_char`
            and `unk_rate`.
        prefix: Put before every key, for a module that logs the same names itself.
        baselines: Also log the unigram's and the bigram's perplexity on the validation text.
        show_tokens: Send this many validation sequences to W&B, shaded by their bits, and the
            tokens that cost most. This uploads your text, and needs a tokenizer.
        group_by: A key of the batch, or a function of it, that gives each row a name or a number.
            It adds `{stage}/{group}/...`.
        save_scores: A folder for each evaluation pass's sums by sequence, which
            `ppl-callbacks compare` reads. They hold no text.
    """


class PerplexityAlarms(Alarms, LightningCallback):
    """Watches the whole run for spikes, stalls, stuck weights, repeated data and more.

    Each alarm goes to the terminal, to `.findings` and to a W&B alert, once per episode. It also
    logs `val/gap` and `{stage}/seen_in_train`. docs/alarms.md lists every code.

    >>> Trainer(callbacks=[PerplexityAlarms(stop_on=["collapse"])])  # doctest: +SKIP

    Args:
        stop_on: Codes that end training, cleanly and on all ranks.
        save_spikes: A folder for the ids of each batch that causes a spike.
    """
