"""The HTTP server: the REST API, the Open Inference Protocol, MQTT and the web page."""
