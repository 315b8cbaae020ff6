"""`fabric.cached`: a decorated function's terms, what it returns, and its wrapper on the asyncio client."""

import asyncio
import functools
import inspect
import typing
from collections.abc import Callable, Coroutine, Iterable
from types import SimpleNamespace
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import msgspec

from seawall.client.call_keys import CallKeys
from seawall.client.codec import UNDECODABLE, Codec
from seawall.client.function_names import FunctionNames, tag_of
from seawall.client.leases import checked_lease
from seawall.client.loading import Loading, Terms
from seawall.client.session import Session, checked_timeout
from seawall.errors import Invalid
from seawall.wire.quantities import Duration, seconds

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

PATIENCE = 2.0
LONGEST = 10 * 365 * 86400

_ANY = Codec(Any)


class Cached(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R_co]: ...

    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, bool]:
        """Forgets the result for these arguments, and any load under way. Returns whether there was a result."""


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Cached[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R]: ...


class Functions:
    """A fabric's cached functions."""

    def __init__(self) -> None:
        self._names = FunctionNames()

    def define(
        self,
        ttl: Duration,
        stale: Duration | None,
        name: str | None,
        ignore: Iterable[str],
        type: Any,
        lease: Duration,
        timeout: Duration,
    ) -> Callable[[Callable[..., Any]], "Function"]:
        fresh, grace = seconds(ttl, "ttl"), seconds(stale, "stale") if stale else 0
        if fresh + grace > LONGEST:
            raise Invalid("ttl and stale may add up to ten years")
        limits = fresh, grace, checked_lease(lease), checked_timeout(timeout)
        ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
        # An ignored argument is often the request's database session, which must not be used behind its back.
        refreshes = bool(grace) or ignored <= {"self", "cls"}

        def define(function: Callable[..., Any]) -> Function:
            is_async = any(map(inspect.iscoroutinefunction, (function, getattr(function, "__call__", None))))  # noqa: B004
            called = (self._names.of(function), tag_of(function)) if name is None else (name, b"")
            return Function(function, Terms(*called, *limits, can_stop=is_async, refreshes=refreshes), ignored, type)

        return define


class Function:
    def __init__(self, function: Callable[..., Any], terms: Terms, ignore: Iterable[str], type: Any) -> None:
        if any(test(function) for test in (inspect.isgeneratorfunction, inspect.isasyncgenfunction)):
            raise Invalid(f"{terms.name} is a generator, which cannot be cached: return a list")
        self.is_async, self.lease = terms.can_stop, terms.lease
        self.keys = CallKeys(function, terms.name, ignore)
        self._function, self._terms, self._type = function, terms, type
        self._loading: Loading | None = None
        self._codec = _ANY
        self._typed = False

    def loading(self, session: Session) -> Loading:
        if not self._loading or self._loading.session is not session:  # as after a fork
            self._loading = Loading(session, self._terms, self._fits)
        return self._loading

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        if not self._typed:  # by the first call, the names in the annotation are defined
            self._codec, self._typed = self._find_codec(), True
        return self.keys.of(args, kwargs)

    def decode(self, raw: bytes) -> Any:
        return self._codec.parse(raw)

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        return self._encode(self._function(*args, **kwargs))

    async def compute_async(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """A plain function runs on a thread, so that the loop can renew its lease."""
        if self.is_async:
            return self._encode(await self._function(*args, **kwargs))
        return await asyncio.to_thread(self.compute, args, kwargs)

    def dress(self, wrapper: Any, invalidate: Callable[..., Any]) -> Any:
        functools.update_wrapper(wrapper, self._function).invalidate = invalidate  # type: ignore[attr-defined]
        first = next(iter(inspect.signature(self._function).parameters), None)
        return Method(wrapper) if first in ("self", "cls") else wrapper

    def _find_codec(self) -> Codec:
        codec = Codec(kind := self._annotated() if self._type is None else self._type)
        try:
            msgspec.json.schema(Any if kind is object else kind)
        except TypeError:
            raise Invalid(
                f"the result of {self._terms.name}, {kind!r}, cannot be read from JSON: "
                "return plain data, a dataclass or a msgspec struct"
            ) from None
        return codec

    def _annotated(self) -> Any:
        function = inspect.unwrap(getattr(self._function, "func", self._function))
        annotation = inspect.signature(self._function).return_annotation
        holder = SimpleNamespace(__annotations__={"it": Any if annotation is inspect.Signature.empty else annotation})
        try:
            return typing.get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)["it"]
        except NameError as error:
            raise Invalid(f"cannot use the return annotation of {self._terms.name} ({error}): give type=") from None

    def _encode(self, result: Any) -> bytes:
        try:
            return self._codec.encode(result)
        except Invalid as error:
            if inspect.iscoroutine(result):
                result.close()
            what = f"the result of {self._terms.name}, a {type(result).__qualname__}, cannot be cached"
            raise Invalid(f"{what}: {str(error).replace('with type=', 'in the return annotation')}") from None

    def _fits(self, raw: bytes) -> bool:
        try:
            self._codec.parse(raw)
        except UNDECODABLE:
            return False
        return True


class Method:
    """Binds `invalidate` along with the call. A plain function's would take the first argument for `self`."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        functools.update_wrapper(self, wrapper)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._wrapper
        bound: Any = functools.partial(self._wrapper, instance)
        bound.invalidate = functools.partial(self._wrapper.invalidate, instance)
        return bound


def wrap(function: Function, session: Callable[[], Session]) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        key, compute = function.key(args, kwargs), functools.partial(function.compute_async, args, kwargs)
        return function.decode(await function.loading(session()).get(key, compute, compute))

    async def invalidate(*args: Any, **kwargs: Any) -> bool:
        return await function.loading(session()).invalidate(function.keys.of(args, kwargs, partly=True))

    return function.dress(call, invalidate)
