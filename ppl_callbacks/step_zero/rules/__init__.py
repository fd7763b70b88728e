"""Rules: functions from evidence to a fault. A rule runs once it is in this list."""

from ppl_callbacks.step_zero.rules import data, labels, loss, parameters, verdict, wiring

# A cause comes before the rules that are its echoes.
RULES = (
    data.ids_out_of_range,
    loss.non_finite,
    loss.wrong_loss_input,
    loss.no_targets,
    data.ids_misread,
    labels.classes_scrambled,
    labels.targets_unmasked,
    labels.labels_not_shifted,
    wiring.answer_visible,
    wiring.rows_mixed,
    labels.labels_misaligned,
    labels.labels_shifted_twice,
    wiring.documents_leak,
    labels.padding_scored,
    wiring.padding_attended,
    data.bos_misplaced,
    labels.reply_mask_off,
    labels.eos_never_scored,
    data.vocab_mismatch,
    parameters.untrained_tokens,
    verdict.pretrained_at_chance,
    verdict.logits_too_wide,
    loss.loss_scale,
    parameters.not_in_optimizer,
    parameters.no_gradient,
    data.ranks_share_data,
    verdict.loss_too_low,
    verdict.loss_too_high,
)
CODES = tuple(dict.fromkeys(rule.code for rule in RULES))
