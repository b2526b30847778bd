"""The flags of an nGPT run, their checks and its tag. Free of torch."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from normlab.ngpt.text import corpus, datasets
from normlab.runs.settings import MACHINE_FLAGS, Settings, check_trainer_flags, make_tag
from normlab.support.cli import require

Arch = Literal["simple", "output_gain", "learned_alpha", "full", "raw_residual", "gpt"]

_LIMITS = {
    "width": (1, 16_384),
    "depth": (1, 1_024),
    "heads": (1, 1_024),
    "head_dim": (2, 1_024),
    "context": (2, 65_536),
    "batch_size": (1, 65_536),
    "alpha_init": (1e-6, 1),
    "lr": (1e-12, 1e6),
    "wd": (0, 1e6),
    "eps": (1e-36, 1e9),
    "epochs": (1, 10**7),
    "steps_per_epoch": (1, 10**7),
}
TEXT_FLAGS = ("text", "val_text", "dataset", "encoding")  # the texts' hashes stand for these
_MOST_PARAMETERS = 2 * 10**9
_MOST_ACTIVATIONS = 5 * 10**10


@dataclass(frozen=True, kw_only=True)
class NGPTSettings(Settings):
    """Train one simplified nGPT on a text, character by character."""

    experiment = "ngpt"
    recipe = 1  # raise it when the maths of existing settings changes
    script = "ngpt_train.py"
    size_flags = "--batch_size, --context, --width, --depth or --threads"
    machine_flags = MACHINE_FLAGS
    watched_losses = ("train_loss", "val_loss", "max_grad_norm", "extra_loss")
    definition_files = ("normlab/ngpt/model.py", "normlab/ngpt/archs.py")
    replaced_flags = {"model": ["arch"]}
    help_groups = dict(arch="model", batch_size="training", text="text")
    help_groups |= dict(engine="machine", device="machine")

    arch: Arch = "simple"
    """The simplified nGPT, or one of its rivals in archs.py."""
    alpha_init: float = 0.05
    """Where alpha starts in learned_alpha and full. Adam moves it at a pace in proportion."""
    width: int = 64
    """The size of the hidden state."""
    depth: int = 4
    """Layers."""
    heads: int = 8
    """Attention heads."""
    head_dim: int = 8
    """The size of each head; even, since rotary positions turn pairs."""
    context: int = 512
    """Characters in a window."""
    batch_size: int = 16
    """Windows in a step."""
    lr: float = 1e-2
    """The peak learning rate. The schedule starts and ends at a hundredth of it."""
    wd: float | None = None
    """AdamW's weight decay of the matrices. Unless given: 0.1 for gpt, and 0 on the sphere."""
    eps: float = 1e-8
    """AdamW's eps."""
    epochs: int = 100
    """The run's length: it takes this many times --steps_per_epoch steps."""
    steps_per_epoch: int = 10
    """Steps in an epoch, which is one row of the log and not a pass over the text."""
    seed: int = 0
    """Sets the initial weights and the batches."""
    text: Path | None = None
    """Your own text, or a folder of *.txt. Unless given: NORMLAB_CORPUS, or Pride and Prejudice."""
    dataset: datasets.Name | None = None
    """A study's text: Austen's six novels, or tiny shakespeare, whose file you give as --text."""
    val_frac: float = 0.2
    """The share that is held out, at the end of each file."""
    val_text: Path | None = None
    """A file or folder to hold out instead. All of the text is then trained on."""
    encoding: str = "utf-8-sig"
    """Of --text and --val_text."""
    keep_boilerplate: bool = False
    """Keep Project Gutenberg's header, credits and licence."""
    engine: Literal["fast", "plain"] | None = None
    """Fused CPU kernels, or plain PyTorch. Unless given: fast on the CPU, plain elsewhere."""
    log_dir: Path = Path("logs/ngpt")
    """Where the run's files go."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_trainer_flags(self, _LIMITS)
        text = self.text if self.dataset else self.text or os.environ.get("NORMLAB_CORPUS")
        if text and not self.text:
            require(Path(text).exists(), f"NORMLAB_CORPUS names {text}, which does not exist")
        object.__setattr__(self, "text", Path(text) if text else None)
        if self.val_text:
            object.__setattr__(self, "val_text", Path(self.val_text))
            require(
                self.val_frac == NGPTSettings.val_frac, "give --val_frac or --val_text, not both"
            )
        require(0 < self.val_frac < 1, f"--val_frac must lie between 0 and 1, not {self.val_frac}")
        require(
            not (self.dataset and self.keep_boilerplate),
            f"--keep_boilerplate: --dataset {self.dataset} has no Gutenberg boilerplate",
        )
        require(
            self.arch in ("learned_alpha", "full") or self.alpha_init == NGPTSettings.alpha_init,
            f"--alpha_init needs --arch learned_alpha or full, since {self.arch} learns no alpha",
        )
        require(
            self.head_dim % 2 == 0,
            f"--head_dim {self.head_dim} is odd; rotary positions need an even one",
        )
        inner = self.heads * self.head_dim
        require(
            self.depth * self.width * (8 * self.width + 4 * inner) <= _MOST_PARAMETERS,
            f"past the limit of {_MOST_PARAMETERS:,} parameters; lower --width or --depth",
        )
        require(
            self.batch_size * self.context * self.depth * (12 * self.width + 6 * inner)
            <= _MOST_ACTIVATIONS,
            f"past the limit of {_MOST_ACTIVATIONS:,} activations; lower --batch_size or --context",
        )
        if self.text or self.val_text:
            self.read_split()  # which checks them

    def _read_text(self) -> str:
        if self.text:
            text = corpus.read_corpus(self.text, self.encoding, self.keep_boilerplate)
        elif self.dataset:
            text = datasets.named(self.dataset)
        else:
            text = datasets.novel(self.keep_boilerplate)
        if self.dataset:
            is_known = corpus.sha256(text) == self._known.sha256
            require(is_known, f"{self.text} is not the text of --dataset {self.dataset}")
        return text

    def read_split(self) -> tuple[str, str]:
        """The text to train on, and the held-out text."""
        text, how = self._read_text(), (self.encoding, self.keep_boilerplate)
        if self.val_text:
            train, held_out = text, corpus.read_corpus(self.val_text, *how)
            for file, one in corpus.read_files(self.val_text, *how).items():
                message = f"--val_text {file} is also in {self.text_name}; take it out of there"
                require(one not in train, message)
        elif len(self._files) > 1:
            train, held_out = corpus.split_each_file(self._files, self.val_frac)
        else:
            cut = corpus.training_length(len(text), self.val_frac)
            train, held_out = text[:cut], text[cut:]
        short = f"{self.text_name} is too short for --context {self.context}: it leaves "
        short += f"{len(train)} characters to train on, and {len(held_out)} held out"
        require(len(train) > self.context and len(held_out) >= self.context, short)
        return train, held_out

    @property
    def _files(self) -> list[str]:
        """The text of each, if they are the user's."""
        if not self.text or self.dataset:
            return []
        return list(corpus.read_files(self.text, self.encoding, self.keep_boilerplate).values())

    @functools.cached_property
    def held_out_sha256(self) -> str | None:
        """None where the held-out text is simply the text's end."""
        is_apart = self.val_text or len(self._files) > 1
        return corpus.sha256(self.read_split()[1]) if is_apart else None

    def notes_on_text(self) -> list[str]:
        notes = []
        if self.text_sha256 not in [known.sha256 for known in datasets.NOVEL.values()]:
            notes.append(f"training on {self.text_name}, which is not the default text")
        for path in (self.text, self.val_text):
            if path and path.is_dir():
                notes += corpus.unread_note(path)
        return notes

    def fetch(self) -> None:
        if not self.text:
            self.read_split()

    @property
    def text_name(self) -> str:
        return str(self.text or self.dataset or "the novel")

    @property
    def _known(self) -> datasets.Known:
        """So that reports and queues need not fetch a study's text."""
        if self.dataset:
            return datasets.NAMED[self.dataset]
        return datasets.NOVEL[self.keep_boilerplate]

    @functools.cached_property
    def text_sha256(self) -> str:
        return corpus.sha256(self._read_text()) if self.text else self._known.sha256

    @property
    def vocabulary_size(self) -> int:
        return len(self.characters) if self.text or self.val_text else self._known.vocabulary_size

    @functools.cached_property
    def characters(self) -> str:
        """The vocabulary: token n stands for `characters[n]`."""
        return "".join(sorted(set("".join(self.read_split()))))

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def tag(self) -> str:
        prefix = f"ngpt_w{self.width}_d{self.depth}_seed{self.seed}"
        is_novel = self.text_sha256 == datasets.NOVEL[False].sha256
        text = "" if is_novel else f"_text{self.text_sha256[:12]}"
        if self.held_out_sha256:
            text += f"_val{self.held_out_sha256[:12]}"
        return make_tag(prefix, self, leave_out=["width", "depth", "seed", *TEXT_FLAGS]) + text

    def config(self) -> dict[str, Any]:
        """The settings as the record holds them."""
        flags = {name: v for name, v in super().config().items() if name not in TEXT_FLAGS}
        flags["text_sha256"] = self.text_sha256
        return flags | ({"held_out_sha256": self.held_out_sha256} if self.held_out_sha256 else {})
