// Package level numbers what a cluster may send and store. docs/peers.md says how
// the hosts agree on it.
package level

import "fmt"

const (
	// First is the level of the first release.
	First = 1
	// Max is the highest level that this release speaks.
	Max = 2
)

// Versions are the two numbers that a cluster agrees on. Each only rises.
type Versions struct {
	// Level says which of the library's messages, entries and formats may be used.
	Level uint32
	// App says the same for the application's own. It is zero at the first level.
	App uint32
}

// Oldest is what every host supports.
var Oldest = Versions{Level: First}

// Covers reports whether neither of v's numbers is below w's.
func (v Versions) Covers(w Versions) bool { return v.Level >= w.Level && v.App >= w.App }

// Max returns the least versions that cover both v and w.
func (v Versions) Max(w Versions) Versions { return Versions{max(v.Level, w.Level), max(v.App, w.App)} }

// Min returns the greatest versions that hosts which support v and w can agree on.
// The first level has no place to store an application's version.
func (v Versions) Min(w Versions) Versions {
	if min(v.Level, w.Level) <= First {
		return Oldest
	}
	return Versions{min(v.Level, w.Level), min(v.App, w.App)}
}

// String names the level, and the application's version if there is one.
func (v Versions) String() string {
	if v.App == 0 {
		return fmt.Sprintf("level %d", v.Level)
	}
	return fmt.Sprintf("level %d and application version %d", v.Level, v.App)
}
