"""Why the server is asyncio.

Times both kinds of gRPC server with an empty handler, and with idle streams open.
"""

import asyncio
import multiprocessing
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvloop

from benchmarks.timing import interleaved_medians

WORKERS = 16
IDLE_STREAMS = 200


def add_handlers(server, unary, stream):
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Stream": grpc.stream_stream_rpc_method_handler(stream),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", methods)])
    return server.add_insecure_port("127.0.0.1:0")


def threaded(ports):
    server = grpc.server(ThreadPoolExecutor(WORKERS))
    port = add_handlers(
        server, lambda request, _: b"ok", lambda requests, _: (b"ok" for _ in requests)
    )
    server.start()
    ports.put(port)
    threading.Event().wait(300)


def event_loop(ports):
    async def unary(request, context):
        return b"ok"

    async def stream(requests, context):
        async for _ in requests:
            await context.write(b"ok")

    async def serve():
        server = grpc.aio.server()
        port = add_handlers(server, unary, stream)
        await server.start()
        ports.put(port)
        await asyncio.sleep(300)

    uvloop.run(serve())


def open_stream(channel):
    outbox = queue.SimpleQueue()
    replies = channel.stream_stream("/Echo/Stream")(iter(outbox.get, None))
    return lambda payload: (outbox.put(payload), next(replies))


def main():
    context = multiprocessing.get_context("spawn")
    ports, channels = context.Queue(), {}
    for serve in (threaded, event_loop):
        context.Process(target=serve, args=(ports,), daemon=True).start()
        channels[serve.__name__] = grpc.insecure_channel(f"127.0.0.1:{ports.get()}")
    for size in (48_000, 600_000):
        sides, payload = {}, bytes(size)
        for name, channel in channels.items():
            for kind, call in (
                ("unary", channel.unary_unary("/Echo/Unary")),
                ("streamed", open_stream(channel)),
            ):
                sides[f"{name} {kind}"] = lambda call=call, payload=payload: call(payload)
        print(
            f"{size // 1000} kB: "
            + ", ".join(f"{k} {ms:.2f} ms" for k, ms in interleaved_medians(sides, 4).items())
        )
    for name, channel in channels.items():
        idle = [open_stream(channel) for _ in range(IDLE_STREAMS)]
        try:
            channel.unary_unary("/Echo/Unary")(b"", timeout=2)
            print(f"{name}: answers beside {len(idle)} idle streams")
        except grpc.RpcError as error:
            print(f"{name}: {error.code().name} beside {len(idle)} idle streams")
        channel.close()
    for child in multiprocessing.active_children():
        child.kill()


if __name__ == "__main__":
    main()
