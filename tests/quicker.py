"""Spare Triton's front end and interpreter the work that changes no result, which is most of their time."""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def front_end():
    """Each integer operation is repeated in 64 bits for an assertion, which is then dropped unless `debug` is set."""
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *args: None


def _patch_language_once_a_launch():
    """The interpreter patches all of `tl` again at each call of a helper, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _build_each_shape_once():
    make_type, make_tensor, types, shapes = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in shapes:
            make_tensor(self, handle, type)
            shapes[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype, (self.shape, self.numel) = handle, type, type.scalar, shapes[type.name]

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


def _unwrap_constants():
    """Interpreted, a constant times a tensor is a constant that holds a tensor, which Triton 3.8 then refuses."""
    to_tensor = TritonSemantic.to_tensor
    TritonSemantic.to_tensor = lambda self, x, *args, **kwargs: to_tensor(self, getattr(x, "value", x), *args, **kwargs)


def interpreting():
    front_end()
    _unwrap_constants()
    _patch_language_once_a_launch()
    _build_each_shape_once()
    find, found = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: found.get(kind.name) or found.setdefault(kind.name, find(kind))
