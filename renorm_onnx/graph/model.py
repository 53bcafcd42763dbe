"""A model as a light skeleton plus the storage of its large tensors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import TensorProto

from renorm_onnx.graph.storage import Array, Embedded, FileSlice, Storage, decode
from renorm_onnx.graph.walk import all_tensors

__all__ = ["INLINE_ELEMENTS", "Model", "Stubs", "copy_of"]

Stubs = list[tuple[TensorProto, Storage]]

INLINE_ELEMENTS = 1024  # Smaller tensors stay in the skeleton, where shape inference reads them.


def copy_of(proto: onnx.ModelProto) -> onnx.ModelProto:
    duplicate = onnx.ModelProto()
    duplicate.CopyFrom(proto)
    return duplicate


@dataclass(frozen=True, eq=False)
class Model:
    """In `proto`, a large tensor is a stub whose external location, `#n`, indexes `stored`.

    onnx itself uses that spelling for data held in memory, so its checker accepts a skeleton.
    """

    proto: onnx.ModelProto
    label: str
    path: Path | None = None  # A file from which a runtime can load this very model.
    stored: list[Storage] = field(default_factory=list)
    origin: Path | None = None  # The file that it was read from, in any format, before any edit.

    def with_proto(self, proto: onnx.ModelProto) -> Model:
        """The same weights under an edited copy of the skeleton."""
        return replace(self, proto=proto, path=None, stored=list(self.stored))

    def attach(self, stub: TensorProto, storage: Storage) -> None:
        stub.data_location = TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=f"#{len(self.stored)}")
        self.stored.append(storage)

    def storage(self, tensor: TensorProto) -> Storage:
        if tensor.data_location != TensorProto.EXTERNAL:
            return Embedded(tensor, self.label)
        return self.stored[int(tensor.external_data[0].value[1:])]

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            return self.storage(tensor).array()
        return decode(tensor, self.label)

    def stubs(self, proto: onnx.ModelProto) -> Stubs:
        """The stubs in `proto`, which is the skeleton or a copy of it."""
        if not self.stored:
            return []
        external = TensorProto.EXTERNAL
        return [(t, self.storage(t)) for t in all_tensors(proto) if t.data_location == external]

    @property
    def data_files(self) -> set[Path]:
        return {storage.path for storage in self.stored if isinstance(storage, FileSlice)}

    @property
    def files(self) -> set[Path]:
        """Every file that the model was read from."""
        return self.data_files | ({self.origin} if self.origin else set())

    @property
    def nbytes(self) -> int:
        """About the size of the model as one file."""
        return self.proto.ByteSize() + sum(s.nbytes for _, s in self.stubs(self.proto))

    def to_proto(self) -> onnx.ModelProto:
        """A new ModelProto with every weight in it."""
        whole = copy_of(self.proto)
        for stub, storage in self.stubs(whole):
            storage.fill(stub)
        return whole
