"""Readers for labeled data sets: class directories, COCO, Pascal VOC, YOLO and CSV."""
