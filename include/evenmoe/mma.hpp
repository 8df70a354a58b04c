// Descriptors of tensor-core instructions, operand layouts and tiles. The kernels are configured
// with these types; all but printing is constexpr.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>

#include "evenmoe/error.hpp"

namespace evenmoe::mma {

enum class Arch : std::uint8_t { kNone, kVolta, kTuring, kAmpere, kHopper };
enum class Dimension : std::uint8_t { kM, kN, kK, kBatch };
enum class Role : std::uint8_t { kA, kB, kOutput, kEpilogueInput };
enum class Operand : std::uint8_t { kA, kB };
/// The dimension along which an operand is contiguous.
enum class Innermost : std::uint8_t { kK, kMOrN };

struct Tile {
  int m = 0;
  int n = 0;
  int k = 0;

  [[nodiscard]] constexpr std::array<int, 3> to_array() const { return {m, n, k}; }
  friend constexpr bool operator==(const Tile&, const Tile&) = default;
  /// Component by component, rounding down.
  friend constexpr Tile operator/(const Tile& whole, const Tile& part) {
    if (part.m <= 0 || part.n <= 0 || part.k <= 0) reject_divisor(part);
    return {.m = whole.m / part.m, .n = whole.n / part.n, .k = whole.k / part.k};
  }

 private:
  [[noreturn]] static void reject_divisor(const Tile& part);
};

/// What one block and one of its warps (on Hopper, warpgroups) multiply in a step.
struct TilePair {
  Tile cta{.m = 128, .n = 128, .k = 32};
  Tile warp{.m = 64, .n = 64, .k = 32};

  friend constexpr bool operator==(const TilePair&, const TilePair&) = default;
};

/// The shape of one instruction. The default is "no MMA", whose code is 0.
class Shape {
 public:
  constexpr Shape() = default;
  /// Throws unless the architecture has this instruction. Hopper's k is 32 bytes of elements.
  constexpr Shape(Arch arch, int m, int n, int k) : tile_{.m = m, .n = n, .k = k}, arch_(arch) {
    if (!exists()) reject();
  }

  static constexpr Shape from_code(std::uint64_t code) {
    const auto field = [code](int shift) { return static_cast<int>((code >> shift) & 0xFFFFU); };
    if (field(48) > static_cast<int>(Arch::kHopper)) reject_code(code);
    return {static_cast<Arch>(field(48)), field(32), field(16), field(0)};
  }

  [[nodiscard]] constexpr std::uint64_t code() const {
    const auto field = [](auto value, int shift) {
      return static_cast<std::uint64_t>(value) << shift;
    };
    return field(arch_, 48) | field(m(), 32) | field(n(), 16) | field(k(), 0);
  }

  [[nodiscard]] constexpr Arch arch() const { return arch_; }
  [[nodiscard]] constexpr int m() const { return tile_.m; }
  [[nodiscard]] constexpr int n() const { return tile_.n; }
  [[nodiscard]] constexpr int k() const { return tile_.k; }
  [[nodiscard]] constexpr Tile tile() const { return tile_; }
  /// The threads that issue the instruction together.
  [[nodiscard]] constexpr int threads() const { return arch_ == Arch::kHopper ? 128 : 32; }
  [[nodiscard]] constexpr int output_per_thread() const { return m() * n() / threads(); }
  [[nodiscard]] constexpr int a_per_thread() const { return m() * k() / threads(); }
  [[nodiscard]] constexpr int b_per_thread() const { return n() * k() / threads(); }

  friend constexpr bool operator==(const Shape&, const Shape&) = default;

 private:
  [[nodiscard]] constexpr bool exists() const {
    const bool ampere = m() == 16 && (n() == 8 || n() == 16) && k() == 16;
    switch (arch_) {
      case Arch::kNone: return tile_ == Tile{};
      case Arch::kVolta: return false;
      case Arch::kTuring: return ampere || tile_ == Tile{.m = 16, .n = 8, .k = 8};
      case Arch::kAmpere: return ampere;
      case Arch::kHopper:
        return m() == 64 && n() >= 8 && n() <= 256 && n() % 8 == 0 && (k() == 16 || k() == 32);
    }
    return false;
  }
  [[noreturn]] void reject() const;
  [[noreturn]] static void reject_code(std::uint64_t code);

  Tile tile_;
  Arch arch_ = Arch::kNone;
};

/// The operands' axes, as (A; B): NT (K,M; K,N), TT (M,K; K,N), TN (M,K; N,K), NN (K,M; N,K).
enum class Layout : std::uint8_t { kNT, kTT, kTN, kNN };

constexpr Innermost innermost(Layout layout, Operand operand) {
  const Layout other = operand == Operand::kA ? Layout::kTT : Layout::kNN;
  return layout == Layout::kTN || layout == other ? Innermost::kK : Innermost::kMOrN;
}

/// The values are those of a shared-memory descriptor's swizzle field.
enum class Swizzle : std::uint8_t { kNone, k128B, k64B, k32B };

/// The width of a core matrix, which is also the unit that swizzles permute.
inline constexpr int kCoreMatrixBytes = 16;

constexpr int swizzle_bytes(Swizzle swizzle) {
  return swizzle == Swizzle::kNone ? kCoreMatrixBytes : 256 >> static_cast<int>(swizzle);
}

constexpr Swizzle swizzle_from_bytes(int bytes) {
  for (const Swizzle swizzle : {Swizzle::kNone, Swizzle::k128B, Swizzle::k64B, Swizzle::k32B}) {
    if (swizzle_bytes(swizzle) == bytes) return swizzle;
  }
  throw Error(
      ErrorCode::kInvalidArgument,
      "swizzle_from_bytes: expected bytes to be 16, 32, 64 or 128, got " + std::to_string(bytes));
}

/// Where a wgmma operand lies in shared memory. Addresses and offsets are in bytes.
struct SharedDescriptor {
  std::uint32_t address = 0;
  std::uint32_t leading_offset = 0;
  std::uint32_t stride = 0;
  std::uint32_t base = 0;  ///< 0 to 7: the phase of a swizzle pattern that is not aligned.
  Swizzle swizzle = Swizzle::kNone;

  [[nodiscard]] constexpr std::uint64_t encode() const {
    const auto field = [](std::uint32_t bytes) -> std::uint64_t { return (bytes & 0x3FFFFU) >> 4; };
    return field(address) | field(leading_offset) << 16 | field(stride) << 32 |
           std::uint64_t{base & 7U} << 49 | static_cast<std::uint64_t>(swizzle) << 62;
  }
};

std::string to_string(Arch arch);              ///< Hopper
std::string to_string(const Shape& shape);     ///< Hopper_64_256_16, or NoOp
std::string to_string(Layout layout);          ///< TN
std::string to_string(Swizzle swizzle);        ///< NoSwizzle, 32B, 64B, 128B
std::string to_string(const Tile& tile);       ///< [128, 128, 32]
std::string to_string(const TilePair& tiles);  ///< cta [128, 128, 32], warp [64, 64, 32]

std::ostream& operator<<(std::ostream& stream, Arch arch);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, Layout layout);
std::ostream& operator<<(std::ostream& stream, Swizzle swizzle);
std::ostream& operator<<(std::ostream& stream, const Tile& tile);
std::ostream& operator<<(std::ostream& stream, const TilePair& tiles);

}  // namespace evenmoe::mma

template <>
struct std::hash<evenmoe::mma::Shape> {
  constexpr std::size_t operator()(const evenmoe::mma::Shape& shape) const noexcept {
    return shape.code();
  }
};

template <>
struct std::hash<evenmoe::mma::Tile> {
  constexpr std::size_t operator()(const evenmoe::mma::Tile& tile) const noexcept {
    std::size_t value = 0;
    for (const int size : tile.to_array()) value = (value << 20) ^ static_cast<std::size_t>(size);
    return value;
  }
};

template <>
struct std::hash<evenmoe::mma::TilePair> {
  constexpr std::size_t operator()(const evenmoe::mma::TilePair& tiles) const noexcept {
    const std::hash<evenmoe::mma::Tile> of;
    return (of(tiles.cta) * 0x9E3779B97F4A7C15U) ^ of(tiles.warp);
  }
};
