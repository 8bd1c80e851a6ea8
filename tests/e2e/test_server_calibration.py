"""The calibration's status and the out-of-domain fraction, in the health check and the metrics."""

from support.images import make_image
from support.servers import encode_png, get_metric, make_image_parts, make_png, run_server


def test_unusable_calibration_degrades_the_health_until_it_is_reset(bundle_directory):
    with run_server(bundle_directory) as server:
        assert get_metric(server, "cil_calibration_status", status="none") == 1
        parts = make_image_parts("apple", range(20, 24))
        server.post_json("/v1/calibration", [("label", "apple")] * 4, files=parts, accept=0.5)
        health = server.get_json("/healthz")
        assert (health["status"], health["calibration"]["status"]) == ("ok", "current")
        assert get_metric(server, "cil_calibration_coverage") == 0.5
        assert get_metric(server, "cil_calibration_unverified_classes") == 5

        removal = server.send_request("DELETE", "/v1/classes", label="apple").json()
        assert removal == {"examples": 8, "coverage_before": 0.5, "coverage_after": 0.0}
        health = server.get_json("/healthz")
        assert health["status"] == "degraded"
        assert [warning["code"] for warning in health["warnings"]] == ["calibration_unusable"]
        assert get_metric(server, "cil_calibration_status", status="unusable") == 1
        assert server.post_json("/v1/classify", make_png("fig"))["reason"] == "calibration_unusable"

        server.send_request("DELETE", "/v1/calibration", status=204)
        assert server.get_json("/healthz")["status"] == "ok"


def test_health_and_metrics_give_the_out_of_domain_fraction(bundle_directory):
    with run_server(bundle_directory) as server:
        assert server.get_json("/healthz")["out_of_domain_fraction"] is None
        server.post_json("/v1/classify", make_png("fig", 20))
        server.post_json("/v1/classify", encode_png(make_image("fig", 20, brightness=0.2)))
        assert server.get_json("/healthz")["out_of_domain_fraction"] == 0.5
        assert get_metric(server, "cil_out_of_domain_fraction") == 0.5
