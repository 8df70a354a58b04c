#include "evenmoe/mma.hpp"

#include <ostream>

#include "core/message.hpp"

namespace evenmoe::mma {
namespace {

using detail::concat;

template <class Enum>
std::string name_of(Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names.begin()[index] : concat("Unknown", index);
}

}  // namespace

void Tile::reject_divisor(const Tile& part) {
  throw Error(ErrorCode::kInvalidArgument,
              concat("Tile::operator/: expected the divisor to be positive, got ", part));
}

void Shape::reject() const {
  throw Error(
      ErrorCode::kInvalidArgument,
      concat("mma::Shape: expected m, n, k to be an instruction of ", arch_, ", got ", tile_));
}

void Shape::reject_code(std::uint64_t code) {
  throw Error(
      ErrorCode::kInvalidArgument,
      concat("mma::Shape::from_code: expected the architecture field to be from 0 to 4, got ",
             code >> 48));
}

std::string to_string(Arch arch) {
  return name_of(arch, {"NoMma", "Volta", "Turing", "Ampere", "Hopper"});
}

std::string to_string(const Shape& shape) {
  if (shape.arch() == Arch::kNone) return "NoOp";
  return concat(shape.arch(), "_", shape.m(), "_", shape.n(), "_", shape.k());
}

std::string to_string(Layout layout) { return name_of(layout, {"NT", "TT", "TN", "NN"}); }

std::string to_string(Swizzle swizzle) {
  return name_of(swizzle, {"NoSwizzle", "128B", "64B", "32B"});
}

std::string to_string(const Tile& tile) {
  return concat("[", tile.m, ", ", tile.n, ", ", tile.k, "]");
}

std::string to_string(const TilePair& tiles) {
  return concat("cta ", tiles.cta, ", warp ", tiles.warp);
}

std::ostream& operator<<(std::ostream& stream, Arch arch) { return stream << to_string(arch); }
std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << to_string(shape);
}
std::ostream& operator<<(std::ostream& stream, Layout layout) {
  return stream << to_string(layout);
}
std::ostream& operator<<(std::ostream& stream, Swizzle swizzle) {
  return stream << to_string(swizzle);
}
std::ostream& operator<<(std::ostream& stream, const Tile& tile) {
  return stream << to_string(tile);
}
std::ostream& operator<<(std::ostream& stream, const TilePair& tiles) {
  return stream << to_string(tiles);
}

}  // namespace evenmoe::mma
