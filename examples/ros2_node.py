"""A ROS 2 node that classifies the sensor_msgs/Image topic `image`, and publishes JSON strings on `prediction`.

Usage: python3 examples/ros2_node.py --ros-args -p bundle:=shop -r image:=/camera/image_raw

This file has not been run under ROS 2. The conversion in ros2_images.py is tested on serialized messages.
Examples that `cil add` or `cil serve` adds to the same bundle take effect while the node runs.
"""

import json
from contextlib import suppress
from dataclasses import asdict

import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.qos import QoSProfile, ReliabilityPolicy
from ros2_images import convert_image
from sensor_msgs.msg import Image
from std_msgs.msg import String

from cil.runtime import Classifier, PictureError


def main():
    """Run the node until ROS shuts down."""
    rclpy.init()
    node = rclpy.create_node("cil")
    publisher = node.create_publisher(String, "prediction", 10)

    def classify_message(message):
        try:
            pixels, bgr = convert_image(message)
            prediction = classifier.classify(pixels, bgr=bgr)
        except PictureError as error:
            node.get_logger().error(str(error), throttle_duration_sec=10)
            return
        stamp = {"sec": message.header.stamp.sec, "nanosec": message.header.stamp.nanosec}
        header = {"stamp": stamp, "frame_id": message.header.frame_id}
        publisher.publish(String(data=json.dumps(asdict(prediction) | header)))

    with Classifier.load(node.declare_parameter("bundle", "bundle").value, read_only=True) as classifier:
        # A depth of 1 keeps only the newest frame, so a slow model builds no backlog.
        qos_profile = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        node.create_subscription(Image, "image", classify_message, qos_profile)
        with suppress(KeyboardInterrupt, ExternalShutdownException):
            rclpy.spin(node)
    node.destroy_node()
    rclpy.try_shutdown()


if __name__ == "__main__":
    main()
