// Package numbering gives each command a number that is unique and rising in its shard.
// The number depends on the log alone, so nothing is stored for it. Applications keep
// these numbers in their state, so the rule can never change.
package numbering

const (
	// MaxCommands is how many commands of one entry can be numbered. The leaders of
	// every release put at most half as many in an entry.
	MaxCommands = 1 << 16
	// MaxIndex is the first index whose commands cannot be numbered. A shard that
	// wrote 100,000 entries a second would reach it after 89 years.
	MaxIndex = 1 << 48
)

// Command returns the number of a command, given its entry's index and how many of that
// entry's commands have run before it.
func Command(index uint64, before int) uint64 { return index*MaxCommands + uint64(before) }
