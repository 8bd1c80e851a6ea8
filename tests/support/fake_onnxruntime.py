"""A fake of ONNX Runtime's CUDA provider on the fake driver. It computes on the CPU, and proves nothing about a GPU."""

from functools import partial

import onnxruntime

from cil.runtime.backends.onnxruntime import CUDA_PROVIDER


class IOBinding:
    def __init__(self, cuda):
        self._cuda = cuda
        self.inputs = {}
        self.outputs = {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self._cuda.require_rule((device_type, device_id) == ("cuda", 0), f"{name} is not bound to the first GPU")
        self.inputs[name] = self._cuda.view_tensor(buffer_ptr, element_type, shape)

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self._cuda.require_rule((device_type, device_id) == ("cuda", 0), f"{name} is not bound to the first GPU")
        self.outputs[name] = self._cuda.view_tensor(buffer_ptr, element_type, shape)


class FakeGpuOnnxRuntime:
    """Patches ONNX Runtime so that a session with the CUDA provider enqueues its runs on a stream of `cuda`."""

    def __init__(self, cuda, monkeypatch):
        self.has_cuda_provider = True
        self.can_start = True
        fake = self

        class Session(onnxruntime.InferenceSession):
            def __init__(self, model, options=None, providers=("CPUExecutionProvider",), **keywords):
                is_cuda_requested = providers[0][0] == CUDA_PROVIDER
                self.is_on_gpu = is_cuda_requested and fake.can_start
                if self.is_on_gpu:
                    self.stream = int(providers[0][1]["user_compute_stream"])
                elif is_cuda_requested:
                    print("Falling back to the CPU.")
                super().__init__(model, options, ["CPUExecutionProvider"], **keywords)

            def get_providers(self):
                return [CUDA_PROVIDER, "CPUExecutionProvider"] if self.is_on_gpu else ["CPUExecutionProvider"]

            def io_binding(self):
                return IOBinding(cuda)

            def run_with_iobinding(self, iobinding, run_options=None):
                is_asynchronous = run_options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
                cuda.require_rule(is_asynchronous, "the run would wait on the host")
                cuda.enqueue_work(
                    self.stream, partial(self.compute_outputs, {**iobinding.inputs}, {**iobinding.outputs})
                )

            def compute_outputs(self, inputs, outputs):
                for (name, buffer), values in zip(outputs.items(), self.run(list(outputs), inputs), strict=True):
                    is_expected = (buffer.shape, buffer.dtype) == (values.shape, values.dtype)
                    cuda.require_rule(is_expected, f"{name} is bound with another shape or type")
                    buffer[...] = values

        def get_available_providers():
            return [CUDA_PROVIDER] if self.has_cuda_provider else []

        monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
        monkeypatch.setattr(onnxruntime, "get_available_providers", get_available_providers)
