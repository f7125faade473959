"""Fit every spectrum with the line groups of a model, or with reference spectra."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from xrfmap.errors import InputError
from xrfmap.fields import CUBE
from xrfmap.ops.base import Op, Stage, Upstream
from xrfmap.physics.model import Model


class Fit(Op):
    """The counts of each line group or reference spectrum in every pixel.

    Parameters
    ----------
    model
        A model.yaml, a PyXRF .json, a PyMca .cfg or a MAPS override file, or the keys of a
        model.yaml as a mapping.
    basis
        In place of a model: an .npz file with the arrays `names` and `spectra`, or a mapping of
        name to spectrum. The spectra have as many channels as the input.
    channels
        The fit range, half-open. By default the model's, or all channels with a basis.
    method
        `weighted` is signed, unbiased least squares; `poisson` is non-negative maximum
        likelihood; `nnls` gives PyXRF's numbers.
    background
        Whether to fit a continuum (`weighted`, `poisson`) or subtract SNIP's background (`nnls`).
    rcond
        `weighted` drops singular values below this share of the largest.
    """

    op = "fit"
    positional = ("model",)

    model: Any = None
    basis: Any = None
    channels: tuple[NonNegativeInt, NonNegativeInt] | None = None
    method: Literal["weighted", "poisson", "nnls"] = "weighted"
    background: bool = True
    rcond: Annotated[float, Field(ge=0, lt=1)] = 1e-6

    @field_validator("model")
    @classmethod
    def _path_or_model(cls, model: Any) -> Path | Model | None:
        if isinstance(model, str | os.PathLike):
            return Path(model)
        return model if model is None or isinstance(model, Model) else Model.from_mapping(model)

    @field_validator("basis")
    @classmethod
    def _path_or_spectra(cls, basis: Any) -> Path | dict[str, Any] | None:
        if isinstance(basis, str | os.PathLike):
            return Path(basis)
        if isinstance(basis, Mapping):
            return {str(name): spectrum for name, spectrum in basis.items()}
        if basis is not None:
            raise InputError("it must be an .npz file, or a mapping of name to spectrum")
        return None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.model is None) == (self.basis is None):
            raise InputError("give either 'model' or 'basis'" + ", not both" * bool(self.model))
        if self.channels is not None and self.channels[0] >= self.channels[1]:
            raise InputError(f"channels: the range {list(self.channels)} is empty")
        return self

    def bind(self, upstream: Upstream) -> Stage:
        # These load scipy and xraylib.
        from xrfmap.ops.fit.stage import FitStage
        from xrfmap.ops.fit.templates import from_basis, from_model
        from xrfmap.physics.blas import one_blas_thread

        field = upstream.field
        if field.dims != CUBE:
            raise InputError(f"a fit needs spectra, but its input has the axes {list(field.dims)}")
        if self.channels is not None and self.channels[1] > field.depth:
            raise InputError(
                f"channels: {list(self.channels)} is out of range; the spectra have {field.depth}"
            )
        with one_blas_thread():
            if self.model is not None:
                setup = from_model(self.model, field, self.channels, pyxrf=self.method == "nnls")
            else:
                setup = from_basis(self.basis, field, self.channels, self.method != "poisson")
            return FitStage(field, setup, self.method, self.background, self.rcond)
