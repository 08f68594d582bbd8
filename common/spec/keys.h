// The keys of a job, read from the JobSpec message by reflection.
#pragma once

#include <string>
#include <vector>

#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

using Field = google::protobuf::FieldDescriptor;

// In the order of their declaration.
std::vector<const Field*> all_fields();
// By its name or an alias; null if there is none.
const Field* find_field(const std::string& name);
// Every name and alias.
std::vector<std::string> all_names();
const v1::Key& key_of(const Field& field);
bool is_set(const v1::JobSpec& spec, const Field& field);

// The values of a key that is a list of numbers. Refuses any that is not a finite one.
std::vector<double> numbers_in(const google::protobuf::RepeatedPtrField<std::string>& texts,
                               std::string_view key);

}  // namespace hone::spec
