"""Latency, throughput and memory of a `cil serve` that this script starts on loopback. Each part prints JSON."""

import asyncio
import http.client
import io
import json
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import cv2
import numpy as np
import psutil
from common import create_parser, measure_seconds, populate_state, run_server, select_parts
from PIL import Image

from cil.runtime import Classifier

WARMUP_REQUEST_COUNT = 20
ADD_INTERVAL_SECONDS = 10
SLOW_CLIENT_INTERVAL_SECONDS = 21
IDLE_CPU_PERCENT = 20


class LoadGenerator:
    """An HTTP client for `server` that posts random `images` and records the responses by category.

    Attributes:
        statuses: For each category, how often each status code or exception occurred.
        latencies: For each (category, status code), the seconds that each response took.
    """

    def __init__(self, server, images):
        self.images = images
        self.process = psutil.Process(server.pid)
        self.statuses = defaultdict(Counter)
        self.latencies = defaultdict(list)
        self.session = aiohttp.ClientSession(
            server.url, headers=server.headers, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )

    def read_memory_mib(self):
        """Return the server's resident memory."""
        return self.process.memory_info().rss / 2**20

    async def send_request(self, category, path, body=None, media_type="image/jpeg"):
        """POST `body`, or a random image, to `path`. After a failure, wait as a well-behaved client would."""
        start_time = time.perf_counter()
        content = io.BytesIO(body or random.choice(self.images))
        try:
            async with self.session.post(path, data=content, headers={"Content-Type": media_type}) as response:
                await response.read()
        except aiohttp.ClientError as error:
            self.statuses[category][type(error).__name__] += 1
            await asyncio.sleep(1)
            return
        self.statuses[category][response.status] += 1
        self.latencies[category, response.status].append(time.perf_counter() - start_time)
        if response.status != 200:
            await asyncio.sleep(float(response.headers.get("Retry-After", 1)))

    async def add_example(self):
        """Add a random image to one of five classes, and return after `ADD_INTERVAL_SECONDS` at the earliest."""
        path = f"/v1/examples?label=added-{self.statuses['add'].total() % 5}"
        await asyncio.gather(self.send_request("add", path), asyncio.sleep(ADD_INTERVAL_SECONDS))

    async def sample_memory(self, samples):
        """Append the server's memory to `samples`, and wait for the sampling interval."""
        samples.append(self.read_memory_mib())
        await asyncio.sleep(0.1)

    async def run_phase(self, category, client_count, seconds, background_jobs=()):
        """Classify from `client_count` clients for `seconds`, and return the successful responses a second.

        Each of `background_jobs` is a tuple of a coroutine function and its arguments, and repeats until the end.
        """

        async def run_client():
            while time.monotonic() < start_time + seconds:
                await self.send_request(category, "/v1/classify")

        async def repeat_job(function, *arguments):
            while True:
                await function(*arguments)

        start_time = time.monotonic()
        initial_count = self.statuses[category][200]
        tasks = [asyncio.ensure_future(repeat_job(*job)) for job in background_jobs]
        await asyncio.gather(*(run_client() for _ in range(client_count)))
        rate = (self.statuses[category][200] - initial_count) / (time.monotonic() - start_time)
        for task in tasks:
            task.cancel()
        for task in tasks:
            with suppress(asyncio.CancelledError):
                await task  # This raises the exception of a job that failed.
        return rate

    def summarize_latencies(self):
        """Return the median and the 99th percentile in milliseconds, keyed by "CATEGORY STATUS"."""
        return {
            f"{category} {status}": {"median": 1e3 * np.median(seconds), "p99": 1e3 * np.percentile(seconds, 99)}
            for (category, status), seconds in self.latencies.items()
        }


def measure_latency(arguments, bundle, images):
    """One classification over HTTP against one in Python, interleaved so that other load affects both equally."""
    with run_server(bundle) as server, Classifier.load(bundle) as classifier:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)

        def classify_over_http(image):
            connection.request("POST", "/v1/classify", image, server.headers)
            return json.load(connection.getresponse())["candidates"]

        seconds = [
            (measure_seconds(classifier.classify, image), measure_seconds(classify_over_http, image))
            for image in random.choices(images, k=WARMUP_REQUEST_COUNT + arguments.requests)
        ]
    python_seconds, http_seconds = np.median(seconds[WARMUP_REQUEST_COUNT:], axis=0)
    return {"python_ms": 1e3 * python_seconds, "http_ms": 1e3 * http_seconds, "ratio": http_seconds / python_seconds}


async def run_load_rounds(arguments, server, bundle, images):
    """Run the rounds of `measure_load` against `server`, and return the metrics."""
    generator = LoadGenerator(server, images)
    round_seconds = arguments.seconds / arguments.rounds
    replacement_bundle = shutil.copytree(bundle, bundle.with_name("replacement"))

    def swap_bundle():
        bundle.rename(bundle.with_name("replaced"))
        replacement_bundle.rename(bundle)

    memory_by_round = [[] for _ in range(arguments.rounds)]
    async with generator.session:
        await generator.run_phase("warmup", 1, 2)
        single_rates = [await generator.run_phase("single", 1, round_seconds / 10)]
        concurrent_rates = []
        for index, memory_samples in enumerate(memory_by_round):
            if index == arguments.rounds // 2:
                asyncio.get_running_loop().call_later(round_seconds / 10, swap_bundle)
            jobs = [(generator.add_example,), (generator.sample_memory, memory_samples)]
            concurrent_rates.append(await generator.run_phase("concurrent", arguments.clients, round_seconds, jobs))
            single_rates.append(await generator.run_phase("single", 1, round_seconds / 10))
        async with generator.session.get("/healthz") as response:
            health = await response.json()

    median_memory = [statistics.median(samples) for samples in memory_by_round]
    steady_memory = median_memory[1:] or median_memory  # The first round is the warm-up.
    return {
        "one_client_per_second": [round(rate, 1) for rate in single_rates],
        "many_clients_per_second": [round(rate, 1) for rate in concurrent_rates],
        "throughput_ratio": statistics.mean(concurrent_rates) / statistics.mean(single_rates),
        "statuses": generator.statuses,
        "latency_ms": generator.summarize_latencies(),
        "swaps": health["bundle"]["swaps"],
        "memory_mib": [round(size) for size in median_memory],
        "memory_peak_mib": max(map(max, memory_by_round)),
        "memory_growth": max(steady_memory) / steady_memory[0] - 1,
    }


def measure_load(arguments, bundle, images):
    """Many clients, with adds and a bundle swap, in rounds that alternate with a single client."""
    with run_server(bundle, "--queue", arguments.queue) as server:
        return asyncio.run(run_load_rounds(arguments, server, bundle, images))


def encode_blank_png(size):
    """Return a 1-bit black PNG of `size` x `size` pixels."""
    buffer = io.BytesIO()
    Image.new("1", (size, size)).save(buffer, "PNG")
    return buffer.getvalue()


def build_largest_requests(images):
    """Return the (path, body, media type) of requests that are each just within a default limit, by name."""
    part_template = b'--next\r\nContent-Disposition: form-data; name="picture"; filename="a.jpg"\r\n\r\n%s\r\n'
    smallest_images = sorted(images, key=len)[:20]
    multipart_body = b"".join(part_template % image for image in islice(cycle(smallest_images), 1000)) + b"--next--\r\n"
    tensor = {"name": "image", "datatype": "UINT8", "shape": [2360, 2360, 3], "data": [7] * (2360 * 2360 * 3)}
    tensor_body = json.dumps({"inputs": [tensor]}, separators=(",", ":")).encode()
    binary_type = "application/octet-stream"

    def build_box_request(box_count, size):
        query = "&".join([f"box=0,0,{size},{size}"] * box_count)
        return f"/v1/classify/boxes?{query}", encode_blank_png(size), binary_type

    return {
        "250 megapixels": ("/v1/classify", encode_blank_png(15_800), binary_type),
        "20 boxes of 100 megapixels": build_box_request(20, 10_000),
        "256 boxes": build_box_request(256, 2800),
        "1,000 images": ("/v1/classify/many", multipart_body, "multipart/form-data; boundary=next"),
        "32 MB of JSON": ("/v2/models/cil/infer", tensor_body, binary_type),
    }


async def hold_connection(server, request_line=None, content_length=0):
    """Act as a slow client of `server`: send at most the headers and single body bytes, and read nothing."""
    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        with suppress(ConnectionError):
            if request_line:
                headers = server.headers | {"Host": "localhost", "Content-Length": content_length}
                header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
                writer.write(f"{request_line} HTTP/1.1\r\n{header_lines}\r\n".encode())
            for _ in range(2):
                await asyncio.sleep(SLOW_CLIENT_INTERVAL_SECONDS)
                writer.write(b"x" if content_length else b"")
                await writer.drain()
    finally:
        writer.transport.abort()


async def run_overload_rounds(arguments, server, images):
    """Run the rounds of `measure_overload` against `server`, and return the metrics."""
    generator = LoadGenerator(server, images)
    round_seconds = arguments.seconds / arguments.rounds
    add_job = (generator.add_example,)
    overload_jobs = [
        *[(hold_connection, server, "POST /v1/classify", 10**6)] * 16,
        *[(hold_connection, server, "POST /v1/examples?label=a", 10**6)] * 16,
        *[(hold_connection, server, "GET /v1/backup")] * 20,
        *[(hold_connection, server)] * 100,
        *((generator.send_request, name, *request) for name, request in build_largest_requests(images).items()),
    ]
    peak_memory = []
    idle_memory = []
    async with generator.session:
        await generator.run_phase("warmup", arguments.clients, min(8, round_seconds), [add_job])
        for _ in range(arguments.rounds):
            await generator.run_phase("baseline", arguments.clients, round_seconds / 4, [add_job])
            memory_samples = []
            jobs = [add_job, (generator.sample_memory, memory_samples), *overload_jobs]
            await generator.run_phase("overloaded", arguments.clients, round_seconds, jobs)
            # The server finishes decoding an image even after its client has disconnected.
            while await asyncio.to_thread(generator.process.cpu_percent, 1) > IDLE_CPU_PERCENT:
                pass
            peak_memory.append(round(max(memory_samples)))
            idle_memory.append(round(generator.read_memory_mib()))

    latencies = generator.summarize_latencies()
    return {
        "statuses": generator.statuses,
        "latency_ms": latencies,
        "p99_ratio": latencies["overloaded 200"]["p99"] / latencies["baseline 200"]["p99"],
        "memory_peaks_mib": peak_memory,
        "memory_after_mib": idle_memory,
    }


def measure_overload(arguments, bundle, images):
    """Normal clients beside slow, idle and very large requests, in rounds that alternate with a baseline."""
    populate_state(bundle, None, class_count=81, example_count=1500)  # A backup then exceeds the socket's buffer.
    with run_server(bundle, "--queue", arguments.queue) as server:
        return asyncio.run(run_overload_rounds(arguments, server, images))


def measure_camera(arguments, bundle, images):
    """The server's CPU usage for a static 640 x 480 scene with sensor noise, at 15 frames a second."""
    frame_size = (640, 480)
    video_path = bundle.with_name("static.mp4")
    scene = cv2.resize(cv2.imdecode(np.frombuffer(images[0], np.uint8), cv2.IMREAD_COLOR), frame_size)
    writer = cv2.VideoWriter(str(video_path), cv2.VideoWriter.fourcc(*"mp4v"), 15, frame_size)
    rng = np.random.default_rng(0)
    for _ in range(75):
        writer.write((scene + rng.normal(0, 4, scene.shape)).clip(0, 255).astype(np.uint8))
    writer.release()

    def measure_core_usage(*options):
        with run_server(bundle, *options) as server:
            time.sleep(2)
            return psutil.Process(server.pid).cpu_percent(min(15, arguments.seconds)) / 100

    core_usage = {
        "every_frame": measure_core_usage("--camera", video_path, "--rate", 1000, "--gate", 0),
        "motion_threshold_only": measure_core_usage("--camera", video_path, "--rate", 1000),
        "defaults": measure_core_usage("--camera", video_path),
        "no_camera": measure_core_usage(),
    }
    return {
        "cores": core_usage,
        "ratios": {name: usage / core_usage["every_frame"] for name, usage in core_usage.items()},
    }


def main():
    """Run each selected part on its own copy of the bundle."""
    parts = [measure_latency, measure_load, measure_overload, measure_camera]
    parser = create_parser(__doc__, parts)
    parser.add_argument("bundle", type=Path, help="a bundle; neither it nor its state is changed")
    parser.add_argument("images", type=Path, help="a directory of JPEG files")
    parser.add_argument("--seconds", type=float, default=600, help="the total duration of the rounds")
    parser.add_argument("--rounds", type=int, default=10, help="the number of rounds of load and overload")
    parser.add_argument("--requests", type=int, default=300, help="the number of latency measurements")
    parser.add_argument("--clients", type=int, default=64, help="the number of concurrent clients")
    parser.add_argument("--queue", type=int, default=64, help="the server's --queue")
    arguments = parser.parse_args()
    images = [path.read_bytes() for path in sorted(arguments.images.rglob("*.jpg"))[:300]]
    if not images:
        parser.error(f"{arguments.images} contains no .jpg files.")
    for name, measure_part in select_parts(parts, arguments.only).items():
        with tempfile.TemporaryDirectory() as directory:
            bundle = shutil.copytree(arguments.bundle, Path(directory, "bundle"))
            print(name, json.dumps(measure_part(arguments, bundle, images), indent=1), flush=True)


if __name__ == "__main__":
    main()
