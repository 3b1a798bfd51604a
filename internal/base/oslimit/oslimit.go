// Package oslimit shares the process's limits among the parts of a host that
// could each use one up. A host that cannot open a file for its log or its store
// stops, so every other use has a bound.
package oslimit

// minOwnFiles is what the log, the store and the peers need under any limit.
const minOwnFiles = 100

// ClientFiles is how many connections of clients may be open: three quarters of
// the limit, or fewer if the rest would be too little.
func ClientFiles() int {
	files := Files()
	return max(min(files/4*3, files-minOwnFiles), 6)
}

// TableFiles is how many of the store's tables may stay open.
func TableFiles() int { return Files() / 8 }

// HandshakeFiles is how many connections to the peer port may be open before
// they have proved who they are.
func HandshakeFiles() int { return max(Files()/16, 4) }
