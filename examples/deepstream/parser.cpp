// A classifier parser for DeepStream's nvinferserver element. It has not been run on DeepStream.
//
// It attaches the label of `class_index`, with `confidence`. The labels are the lines of labels.txt in the working
// directory. Build it with:
//   g++ -shared -fPIC -I/opt/nvidia/deepstream/deepstream/sources/includes parser.cpp -o libcil_parser.so

#include <cstdint>
#include <cstring>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "nvdsinfer.h"

static std::vector<std::string> ReadLabels() {
  std::vector<std::string> labels;
  std::ifstream file("labels.txt");
  for (std::string line; std::getline(file, line);) labels.push_back(line);
  return labels;
}

static const void* FindBuffer(const std::vector<NvDsInferLayerInfo>& layers, const char* name) {
  for (const auto& layer : layers) {
    if (std::strcmp(layer.layerName, name) == 0) return layer.buffer;
  }
  return nullptr;
}

extern "C" bool ParseCilOutputs(const std::vector<NvDsInferLayerInfo>& layers, const NvDsInferNetworkInfo&, float,
                                std::vector<NvDsInferAttribute>& attributes, std::string& description) {
  static const std::vector<std::string> labels = ReadLabels();
  const auto* class_index = static_cast<const int32_t*>(FindBuffer(layers, "class_index"));
  const auto* confidence = static_cast<const float*>(FindBuffer(layers, "confidence"));
  if (!class_index || !confidence) {
    std::cerr << "The model lacks the output class_index or confidence. Export it with --format onnx.\n";
    return false;
  }
  if (*class_index >= static_cast<int32_t>(labels.size())) {
    std::cerr << "labels.txt has no line for class " << *class_index << ". Write it from the ONNX file.\n";
    return false;
  }

  // An unknown object gets an attribute too. Without one, a tracked object would keep its previous label.
  description = *class_index < 0 ? "unknown" : labels[*class_index];
  NvDsInferAttribute attribute{};
  attribute.attributeValue = static_cast<unsigned int>(*class_index);
  attribute.attributeConfidence = *confidence;
  attribute.attributeLabel = strdup(description.c_str());  // DeepStream frees it.
  attributes.push_back(attribute);
  return true;
}
