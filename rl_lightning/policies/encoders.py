"""From the arrays of an observation to one vector of features, chosen by the space."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import user_code
from rl_lightning.envs.layout import Layout, Leaf
from rl_lightning.envs.spaces import choice_counts
from rl_lightning.errors import OptionError
from rl_lightning.policies.networks import cnn, is_large_image
from rl_lightning.policies.normalizers import ObservationNormalizer

Tensors = Mapping[str, Tensor]

_MAX_ONE_HOT = 4096
_EMBEDDING_SIZE = 64


class Numbers(nn.Module):
    """Floats, normalised if asked, in the shape that they came in."""

    def __init__(self, leaf: Leaf, frames: int, normalize: bool) -> None:
        super().__init__()
        self.shape = ((frames,) if frames > 1 else ()) + (leaf.shape or (1,))
        normalize &= isinstance(leaf.space, spaces.Box)
        self.normalizer = ObservationNormalizer(leaf.shape) if normalize else None

    def forward(self, values: Tensor) -> Tensor:
        values = values.float()
        if self.normalizer is not None:
            values = self.normalizer(values)
        return values if values.ndim > len(self.shape) else values[..., None]


class Image(nn.Module):
    """Pixels as `[rows, channels, height, width]`, with stacked frames among the channels."""

    def __init__(self, leaf: Leaf, frames: int, normalize: bool) -> None:
        super().__init__()
        self.channels_last = _has_channels_last(leaf.shape)
        height, width = _sides(leaf.shape)
        self.shape = (frames * math.prod(leaf.shape) // (height * width), height, width)
        is_bytes = leaf.dtype is np.uint8 and not normalize
        self.brightest = max(1, int(leaf.space.high.max())) if is_bytes else 1  # type: ignore[attr-defined]
        self.normalizer = ObservationNormalizer(leaf.shape) if normalize else None
        self.interleave = False
        """Keep each pixel's channels together in memory, which speeds convolutions up."""

    def forward(self, pixels: Tensor) -> Tensor:
        if self.normalizer is not None:
            pixels = self.normalizer(pixels)
        if self.channels_last:
            pixels = pixels.movedim(-1, -3)
        pixels = pixels.reshape(-1, *self.shape)
        if self.interleave:
            pixels = torch.stack(pixels.unbind(1), dim=-1).movedim(-1, 1)
        if self.normalizer is not None:
            return pixels
        return pixels.to(torch.float32, copy=True).div_(self.brightest)


class Categories(nn.Module):
    """One-hot codes, side by side; or a learned embedding where those would be too long."""

    offsets: Tensor

    def __init__(self, leaf: Leaf, frames: int) -> None:
        super().__init__()
        counts = choice_counts(leaf.space) * frames
        starts = np.tile(np.ravel(leaf.space.start), frames)  # type: ignore[attr-defined]
        offsets = np.cumsum([0, *counts[:-1]]) - starts.astype(np.int64)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        embed = max(counts) > _MAX_ONE_HOT
        self.embedding = nn.Embedding(sum(counts), _EMBEDDING_SIZE) if embed else None
        self.shape = (len(counts) * _EMBEDDING_SIZE if embed else sum(counts),)

    def forward(self, values: Tensor) -> Tensor:
        places = values.reshape(-1, len(self.offsets)) + self.offsets
        if self.embedding is not None:
            return self.embedding(places).flatten(1)
        return torch.zeros(places.shape[0], *self.shape, device=places.device).scatter(1, places, 1)


Preparation = Numbers | Image | Categories


class Encoder(nn.Module):
    """Prepares each array, then runs a CNN over each image, or the user's network over them all."""

    def __init__(
        self,
        layout: Layout,
        *,
        normalize: bool,
        normalize_pixels: bool,
        custom: user_code.Part | None,
        conv_arch: list[list[int]] | None,
    ) -> None:
        super().__init__()
        self._layout = layout
        prepared = [
            _preparation(leaf, layout.frames, normalize, normalize_pixels) for leaf in layout.leaves
        ]
        self.preparations = nn.ModuleList(prepared)
        self.normalizers = {
            leaf.name: part.normalizer
            for leaf, part in zip(layout.leaves, prepared, strict=True)
            if not isinstance(part, Categories) and part.normalizer is not None
        }
        self.custom: nn.Module | None = None
        self.networks = nn.ModuleList()
        has_images = any(isinstance(part, Image) for part in prepared)
        if conv_arch is not None and (custom is not None or not has_images):
            raise OptionError("conv_arch applies only to images, and not with your own encoder.")
        if custom is None:
            for part in prepared:
                if isinstance(part, Image):
                    part.interleave = True
                    self.networks.append(cnn(part.shape, part.brightest, conv_arch))
                else:
                    self.networks.append(nn.Flatten())
        else:
            boxes = [spaces.Box(-np.inf, np.inf, part.shape) for part in prepared]
            build, space = user_code.resolve(custom), layout.nest(boxes, spaces.Dict, spaces.Tuple)
            user_code.check_call(build, "The space and init_args", space)
            self.custom = build(space)
            if not isinstance(self.custom, nn.Module):
                raise OptionError(f"encoder must build an nn.Module, not {type(self.custom)}.")
        self.is_deep = has_only_large_images(layout)
        self.size = self._measure()

    def forward(self, inputs: Tensors) -> Tensor:
        """The features, `[rows, size]`."""
        leaves = zip(self._layout.leaves, self.preparations)  # noqa: B905
        prepared = [prepare(inputs[leaf.name]) for leaf, prepare in leaves]
        if self.custom is not None:
            return self.custom(self._layout.nest(prepared))
        features = [
            values if values.ndim == 2 else network(values)
            for network, values in zip(self.networks, prepared)  # noqa: B905
        ]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    @torch.no_grad()
    def _measure(self) -> int:
        blank = {name: torch.tensor(rows) for name, rows in self._layout.blank_inputs(2).items()}
        features = self.eval()(blank)
        self.train()
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = getattr(features, "shape", type(features))
            raise OptionError(f"encoder must return [rows, features]; for 2 rows it gave {found}.")
        return features.shape[1]


def has_only_large_images(layout: Layout) -> bool:
    return all(leaf.is_image and is_large_image(*_sides(leaf.shape)) for leaf in layout.leaves)


def _preparation(leaf: Leaf, frames: int, normalize: bool, normalize_pixels: bool) -> Preparation:
    if leaf.dtype is np.int64:
        return Categories(leaf, frames)
    if leaf.is_image:
        return Image(leaf, frames, normalize_pixels if leaf.dtype is np.uint8 else normalize)
    return Numbers(leaf, frames, normalize)


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if _has_channels_last(shape) else shape[-2:]


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """The two equal axes are the sides; failing that, the channels are the shorter end."""
    if len(shape) == 2:
        return False
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last <= first)
