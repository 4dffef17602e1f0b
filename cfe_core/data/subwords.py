"""Training a joint SentencePiece vocabulary, delivered as a plain `transformers` tokenizer."""

import io
import re
from collections.abc import Iterable

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

# From this size on, the 256 byte tokens that let any character through cost at most an eighth of the pieces.
BYTE_FALLBACK_FROM = 2048
MAX_PIECES = 1_000_000
PASSAGE = 1000  # characters; SentencePiece learns nothing from much longer lines
SPACES = r"[ \t\r\n]+"


def check_size(size: int) -> None:
    if not 4 < size <= MAX_PIECES:
        raise ValueError(f"a vocabulary has from 5 to {MAX_PIECES:,} pieces; got --vocab-size {size}")


def train_tokenizer(texts: Iterable[str], size: int) -> TokenizersBackend:
    """Exactly `size` pieces, by BPE: ten times as quick to train as unigram, and the same on any machine."""
    check_size(size)
    # NFC and not SentencePiece's usual NFKC, which would turn "½" and "…" into other text for good.
    normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(SPACES), " "), normalizers.Strip()]
    )
    byte_fallback = size >= BYTE_FALLBACK_FROM
    pieces = _learn_pieces([normalizer.normalize_str(text) for text in texts], size, byte_fallback)
    ids = {piece: index for index, piece in enumerate(pieces)}
    # SentencePiece lists pieces in the order in which it merges them, from whichever two halves it finds.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces[4 + 256 * byte_fallback :]
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback)
    )
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return TokenizersBackend(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def _learn_pieces(texts: list[str], size: int, byte_fallback: bool) -> list[str]:
    if not any(texts):
        raise ValueError("there is no text to learn a vocabulary from")
    # SentencePiece passes over long lines, lines with "▅" and text that spells a special token. Listed
    # once more on their own, their characters still get pieces.
    passed_over = (text for text in texts if len(text) > PASSAGE or re.search("▅|<(pad|unk|/?s)>", text))
    characters = sorted(set().union(*passed_over) - {" ", "▅"})
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*texts, *characters]),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            byte_fallback=byte_fallback,
            character_coverage=0.9999 if byte_fallback else 1.0,
            normalization_rule_name="identity",
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
        )
    except RuntimeError as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            advice = f"this text has enough for at most {most[1]}"
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            advice = f"its characters alone need {least[1]}"
        else:
            advice = str(error)
        raise ValueError(f"cannot learn a vocabulary of {size} pieces: {advice}") from error
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(index) for index in range(size)]
