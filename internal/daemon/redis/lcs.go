package redis

import "github.com/rafthost/raft-host/kv/ops"

// maxLCSCells is Redis's bound on the table of an LCS: cells of four bytes, up to
// the size of the largest value. The shorter string then has under 1,449 bytes.
const maxLCSCells = ops.MaxValueBytes / 4

// lcsTables bounds how many of those tables exist at once.
var lcsTables = make(chan struct{}, 4)

type lcsOptions struct {
	onlyLength, indexes, withLengths bool
	minLength                        int64
}

func lcs(p *plan, args [][]byte) (reply, error) {
	var o lcsOptions
	for rest := args[3:]; len(rest) > 0; rest = rest[1:] {
		switch {
		case is(rest[0], "LEN"):
			o.onlyLength = true
		case is(rest[0], "IDX"):
			o.indexes = true
		case is(rest[0], "WITHMATCHLEN"):
			o.withLengths = true
		case is(rest[0], "MINMATCHLEN") && len(rest) > 1:
			rest = rest[1:]
			var ok bool
			if o.minLength, ok = parseInt(rest[0]); !ok {
				return reply{}, errNotInteger
			}
		default:
			return reply{}, errSyntax
		}
	}
	if o.onlyLength && o.indexes {
		return reply{}, replyError("ERR If you want both the length and indexes, please just use IDX.")
	}
	p.add(ops.Op{Kind: ops.Get, Key: args[1]})
	p.add(ops.Op{Kind: ops.Get, Key: args[2]})
	return reply{write: func(w *writer, results []ops.Result, _ int64) { o.write(w, results[0].Value, results[1].Value) }}, nil
}

func (o lcsOptions) write(w *writer, a, b []byte) {
	if len(a)+1 > maxLCSCells/(len(b)+1) {
		w.fail(replyError("ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len"))
		return
	}
	var common []byte
	var shown []match
	matches := commonRuns(a, b)
	for i, m := range matches {
		if int64(m.length) >= o.minLength {
			shown = append(shown, m)
		}
		m = matches[len(matches)-1-i]
		common = append(common, a[m.inA:][:m.length]...)
	}
	switch {
	case o.onlyLength:
		w.integer(int64(len(common)))
	case o.indexes:
		w.pairs(2)
		w.strings("matches")
		w.array(len(shown))
		for _, m := range shown {
			m.write(w, o.withLengths)
		}
		w.strings("len")
		w.integer(int64(len(common)))
	default:
		w.bulk(common)
	}
}

// A match is a run of bytes that two strings share, by where it starts in each.
type match struct{ inA, inB, length int }

func (m match) write(w *writer, withLength bool) {
	if withLength {
		w.array(3)
	} else {
		w.array(2)
	}
	for _, start := range []int{m.inA, m.inB} {
		w.array(2)
		w.integer(int64(start))
		w.integer(int64(start + m.length - 1))
	}
	if withLength {
		w.integer(int64(m.length))
	}
}

// commonRuns returns a longest common subsequence as runs, the last first. Of
// several that are as long, it chooses the one that Redis does.
func commonRuns(a, b []byte) (matches []match) {
	lcsTables <- struct{}{}
	defer func() { <-lcsTables }()
	// The cell of i and j has the length of the answer for a[:i] and b[:j].
	table := make([]uint16, (len(a)+1)*(len(b)+1))
	cell := func(i, j int) *uint16 { return &table[i*(len(b)+1)+j] }
	for i := range a {
		for j := range b {
			if a[i] == b[j] {
				*cell(i+1, j+1) = *cell(i, j) + 1
			} else {
				*cell(i+1, j+1) = max(*cell(i, j+1), *cell(i+1, j))
			}
		}
	}
	for i, j := len(a), len(b); i > 0 && j > 0; {
		length := 0
		for ; i > 0 && j > 0 && a[i-1] == b[j-1]; length++ {
			i, j = i-1, j-1
		}
		switch {
		case length > 0:
			matches = append(matches, match{i, j, length})
		case *cell(i-1, j) > *cell(i, j-1):
			i--
		default:
			j--
		}
	}
	return matches
}
