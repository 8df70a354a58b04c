#include "evenmoe/mma.hpp"

#include <unordered_set>

#include "core/message.hpp"
#include "support.hpp"

namespace evenmoe::mma {
namespace {

using detail::concat;
using testing::throws;

constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
constexpr Shape kWidest(Arch::kHopper, 64, 256, 16);
constexpr Shape kAmpere(Arch::kAmpere, 16, 8, 16);

static_assert(Shape().code() == 0 && Shape::from_code(0) == Shape());
static_assert(kWidest.code() == 0x0004'0040'0100'0010 && kAmpere.code() == 0x0003'0010'0008'0010);
static_assert(Shape(Arch::kTuring, 16, 8, 8).code() == 0x0002'0010'0008'0008);
static_assert(static_cast<int>(Arch::kVolta) == 1);
static_assert(Shape::from_code(kWidest.code()) == kWidest && kWidest != kAmpere);
static_assert(kWidest.arch() == Arch::kHopper && kWidest.tile() == Tile{64, 256, 16});
static_assert(kWidest.m() == 64 && kWidest.n() == 256 && kWidest.k() == 16);
static_assert(kWidest.output_per_thread() == 128 && kWidest.a_per_thread() == 8 &&
              kWidest.b_per_thread() == 32);
static_assert(kAmpere.output_per_thread() == 4 && kAmpere.a_per_thread() == 8 &&
              kAmpere.b_per_thread() == 4);

constexpr bool is_layout(int code, Layout layout, Innermost a, Innermost b) {
  return static_cast<int>(layout) == code && innermost(layout, Operand::kA) == a &&
         innermost(layout, Operand::kB) == b;
}
static_assert(is_layout(0, Layout::kNT, Innermost::kMOrN, Innermost::kMOrN));
static_assert(is_layout(1, Layout::kTT, Innermost::kK, Innermost::kMOrN));
static_assert(is_layout(2, Layout::kTN, Innermost::kK, Innermost::kK));
static_assert(is_layout(3, Layout::kNN, Innermost::kMOrN, Innermost::kK));

constexpr bool is_swizzle(int code, int bytes) {
  const auto swizzle = static_cast<Swizzle>(code);
  return swizzle_bytes(swizzle) == bytes && swizzle_from_bytes(bytes) == swizzle;
}
static_assert(is_swizzle(0, 16) && is_swizzle(1, 128) && is_swizzle(2, 64) && is_swizzle(3, 32));
static_assert(kCoreMatrixBytes == 16);

static_assert(SharedDescriptor{}.encode() == 0);
static_assert(SharedDescriptor{0x1230, 0x40, 0x400, 5, Swizzle::k128B}.encode() ==
              0x400A'0040'0004'0123);
// Only bits 4 to 17 of an address or offset count.
static_assert(SharedDescriptor{~0U, ~0U, ~0U, 0, Swizzle::k32B}.encode() == 0xC000'3FFF'3FFF'3FFF);

static_assert(TilePair{}.cta == Tile{128, 128, 32} && TilePair{}.warp == Tile{64, 64, 32});
static_assert(Tile{128, 100, 32} / Tile{64, 8, 32} == Tile{2, 12, 1});
static_assert(Tile{1, 2, 3}.to_array() == std::array{1, 2, 3});
static_assert(Tile{1, 2, 3} != Tile{1, 3, 2} && TilePair{} != TilePair{.warp = {64, 32, 32}});

TEST(Mma, ExactlyTheListedInstructionsExist) {
  std::unordered_set<std::string> expected{"NoOp",           "Turing_16_8_8",
                                           "Turing_16_8_16", "Turing_16_16_16",
                                           "Ampere_16_8_16", "Ampere_16_16_16"};
  for (int n = 8; n <= 256; n += 8) {
    expected.insert({concat("Hopper_64_", n, "_16"), concat("Hopper_64_", n, "_32")});
  }
  std::unordered_set<std::string> names;
  std::unordered_set<std::size_t> hashes;
  for (const Arch arch : {Arch::kNone, Arch::kVolta, Arch::kTuring, Arch::kAmpere, Arch::kHopper}) {
    for (const int m : {0, 16, 64, 128}) {
      for (int n = 0; n <= 264; n += 4) {
        for (const int k : {0, 8, 16, 32, 64}) {
          try {
            const Shape shape(arch, m, n, k);
            EXPECT_EQ(Shape::from_code(shape.code()), shape);
            names.insert(to_string(shape));
            hashes.insert(std::hash<Shape>{}(shape));
          } catch (const Error& error) {
            ASSERT_EQ(error.code(), kInvalid);
          }
        }
      }
    }
  }
  EXPECT_EQ(names, expected);
  EXPECT_EQ(hashes.size(), expected.size());
}

TEST(Mma, Prints) {
  EXPECT_EQ(concat(kWidest, " ", Shape(), " ", Arch::kVolta), "Hopper_64_256_16 NoOp Volta");
  EXPECT_EQ(concat(Layout::kNT, Layout::kTT, Layout::kTN, Layout::kNN), "NTTTTNNN");
  EXPECT_EQ(concat(Swizzle::kNone, " ", Swizzle::k32B, " ", Swizzle::k64B, " ", Swizzle::k128B),
            "NoSwizzle 32B 64B 128B");
  EXPECT_EQ(concat(TilePair{}.cta), "[128, 128, 32]");
  EXPECT_EQ(concat(TilePair{}), "cta [128, 128, 32], warp [64, 64, 32]");
}

TEST(Mma, HashesTellPermutationsApart) {
  const std::hash<Tile> tile;
  EXPECT_EQ((std::unordered_set{tile({1, 2, 3}), tile({2, 1, 3}), tile({1, 3, 2}), tile({1, 2, 3})}
                 .size()),
            3);
  const TilePair pair;
  EXPECT_NE(std::hash<TilePair>{}(pair), std::hash<TilePair>{}({pair.warp, pair.cta}));
  EXPECT_NE(std::hash<Layout>{}(Layout::kTN), std::hash<Layout>{}(Layout::kNT));
}

TEST(Mma, ErrorsSayWhatArrived) {
  EXPECT_TRUE(
      throws(kInvalid, {"Ampere", "[16, 8, 8]"}, [] { return Shape(Arch::kAmpere, 16, 8, 8); }));
  EXPECT_TRUE(
      throws(kInvalid, {"from_code", "got 5"}, [] { return Shape::from_code(5ULL << 48); }));
  // 260 would be Hopper if it were cut to a byte.
  EXPECT_TRUE(
      throws(kInvalid, {"got 260"}, [] { return Shape::from_code(kWidest.code() | 1ULL << 56); }));
  EXPECT_TRUE(
      throws(kInvalid, {"swizzle_from_bytes", "got 256"}, [] { return swizzle_from_bytes(256); }));
  EXPECT_TRUE(throws(kInvalid, {"divisor", "[1, 0, 1]"}, [] { return Tile{} / Tile{1, 0, 1}; }));
}

}  // namespace
}  // namespace evenmoe::mma
