"""An RTSP server that streams one still image at rtsp://127.0.0.1:PORT/live.

Usage: rtsp_server.py PORT IMAGE.png USER PASSWORD

Without arguments, it exits with status 0 if the GStreamer elements that it needs are installed.
"""

import sys

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

REQUIRED_ELEMENTS = ("pngdec", "imagefreeze", "videoconvert", "vp8enc", "rtpvp8pay")


def serve_image(port, image_path, user, password):
    permissions = GstRtspServer.RTSPPermissions()
    for permission in ("media.factory.access", "media.factory.construct"):
        permissions.add_permission_for_role("viewer", permission, True)
    factory = GstRtspServer.RTSPMediaFactory()
    factory.set_launch(
        f'( filesrc location="{image_path}" ! pngdec ! videoconvert ! imagefreeze is-live=true '
        "! video/x-raw,format=I420,framerate=25/1 ! vp8enc deadline=1 keyframe-max-dist=5 ! rtpvp8pay name=pay0 pt=96 )"
    )
    factory.set_permissions(permissions)

    token = GstRtspServer.RTSPToken()
    token.set_string("media.factory.role", "viewer")
    auth = GstRtspServer.RTSPAuth()
    auth.add_basic(GstRtspServer.RTSPAuth.make_basic(user, password), token)

    server = GstRtspServer.RTSPServer(address="127.0.0.1", service=port)
    server.set_auth(auth)
    server.get_mount_points().add_factory("/live", factory)
    server.attach(None)
    GLib.MainLoop().run()


if __name__ == "__main__":
    Gst.init(None)
    if len(sys.argv) == 1:
        sys.exit(0 if all(map(Gst.ElementFactory.find, REQUIRED_ELEMENTS)) else 1)
    serve_image(*sys.argv[1:])
