"""Rules about the ids: their range, their width, their tokenizer, and which rank gets which."""

from __future__ import annotations

from ppl_callbacks.step_zero.evidence import loss, tokens
from ppl_callbacks.step_zero.recorder import StrayIds
from ppl_callbacks.step_zero.rule import Fault, rule

# A head may exceed its tokenizer by this share and these ids, or up to the next power of two.
SPARE_SHARE, SPARE_IDS = 0.3, 128


@rule("ids-out-of-range", "error", needs=(loss.stray_ids,))
def ids_out_of_range(strays: StrayIds | None) -> Fault | None:
    if strays is None:
        return None
    fix = "size the embedding and the head to len(tokenizer), or use the model's own tokenizer."
    if strays.where == "embedding":
        fix += " If that table is of positions, shorten the rows."
    if min(strays.examples) < 0:
        fix = "keep negative ids out of the inputs, and give the loss the labels' ignore_index."
    return Fault(
        f"{strays.count:,} ids, such as {strays.examples}, are outside the {strays.where}'s range "
        f"of 0 to {strays.size - 1:,}.",
        "the data has ids that the model lacks. On a GPU this ends in a device-side assert.",
        fix,
    )


@rule("ids-misread", "warning", needs=(tokens.misread,))
def ids_misread(misread: tokens.Misread | None) -> Fault | None:
    if misread is None:
        return None
    if misread.kind == "split":
        return Fault(
            f"every second id is 0 or next to it, as in {misread.examples}.",
            "the ids were written as wider integers than they are read as, so each is cut in two.",
            "read the file with the dtype that wrote it, such as np.uint32 for np.uint16.",
        )
    return Fault(
        f"the ids fill the range up to {misread.examples[0]:,} and stop, in a vocabulary of "
        f"{misread.vocab_size:,}.",
        "they were stored as 16-bit integers, so every id above 65,535 has become another token.",
        "tokenize the text again, and store it as np.uint32.",
    )


@rule("bos-misplaced", "warning", needs=(tokens.misplaced_start,))
def bos_misplaced(start: tokens.MisplacedStart | None) -> Fault | None:
    if start is None:
        return None
    if start.kind == "doubled":
        return Fault(
            f"{start.count:,} of {start.of:,} rows begin with the start token (id {start.id}) "
            "twice.",
            "the chat template adds one and the tokenizer another. The model is tuned on a start "
            "that it will not meet in use.",
            "tokenize the template's text with add_special_tokens=False.",
        )
    return Fault(
        f"the first scored token of all {start.count:,} replies is the start token (id "
        f"{start.id}).",
        "the prompt and the reply were tokenized apart, and each got one. The model will learn to "
        "begin its answers with it.",
        "tokenize the reply with add_special_tokens=False.",
    )


@rule("vocab-mismatch", "warning", needs=(tokens.sizes,))
def vocab_mismatch(sizes: tokens.Sizes) -> Fault | None:
    head, size = sizes.head, sizes.tokenizer
    if size and size > head:
        seen = f"the tokenizer has {size:,} ids, and the head only {head:,}."
    elif size and sizes.largest_target >= size:
        seen = f"id {sizes.largest_target:,} is a target, and the tokenizer has only {size:,} ids."
    elif size and head > max((1 + SPARE_SHARE) * size + SPARE_IDS, 1 << (size - 1).bit_length()):
        seen = f"the head has {head:,} classes, far more than the tokenizer's {size:,} ids."
    elif sizes.declared and sizes.declared > head:
        seen = f"vocab_size is {sizes.declared:,}, and the head has {head:,} classes."
    else:
        return None
    return Fault(
        seen,
        "the tokenizer is not the model's, or gained tokens that the model did not.",
        "use the model's own tokenizer, and after adding tokens resize the embedding and the head.",
    )


@rule("ranks-share-data", "warning", needs=(loss.digest,), across_ranks=True)
def ranks_share_data(digests: list[int]) -> Fault | None:
    same = [i for i, digest in enumerate(digests) if digest and digests.count(digest) > 1]
    if not same:
        return None
    return Fault(
        f"{len(same)} of {len(digests)} data-parallel ranks, such as {same[:4]}, have the same "
        "first batch as another.",
        "they repeat each other's work, so the batch is smaller than it seems.",
        "use a DistributedSampler, split an IterableDataset by rank, or seed the sampling by rank.",
    )
