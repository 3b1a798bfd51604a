package redis

import (
	"bytes"
	"math"

	"github.com/rafthost/raft-host/kv/ops"
)

// rename plans RENAME, or with onlyIfAbsent RENAMENX.
func rename(onlyIfAbsent bool) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		from, to := args[1], args[2]
		p.add(ops.Op{Kind: ops.Stat, Key: from, If: ops.IfPresent})
		if !bytes.Equal(from, to) {
			o := ops.Op{Kind: ops.Copy, Key: to, Value: from, If: ops.IfChained}
			if onlyIfAbsent {
				o.If |= ops.IfAbsent
			}
			p.add(o)
			p.add(ops.Op{Kind: ops.Delete, Key: from, If: ops.IfChained})
		}
		return reply{write: func(w *writer, results []ops.Result, _ int64) {
			switch {
			case !results[0].Found:
				w.fail(replyError("ERR no such key"))
			case onlyIfAbsent:
				w.flag(results[len(results)-1].Changed)
			default:
				w.ok()
			}
		}}, nil
	}
}

func copyKey(p *plan, args [][]byte) (reply, error) {
	o := ops.Op{Kind: ops.Copy, Key: args[2], Value: args[1], If: ops.IfAbsent}
	var db int64
	for rest := args[3:]; len(rest) > 0; rest = rest[1:] {
		switch {
		case is(rest[0], "REPLACE"):
			o.If = 0
		case is(rest[0], "DB") && len(rest) > 1:
			rest = rest[1:]
			var err error
			if db, err = parseDB(rest[0]); err != nil {
				return reply{}, err
			}
		default:
			return reply{}, errSyntax
		}
	}
	if db != 0 {
		return reply{}, replyError("ERR Copying to another database is not allowed in cluster mode")
	}
	if bytes.Equal(o.Key, o.Value) {
		return reply{}, replyError("ERR source and destination objects are the same")
	}
	p.add(o)
	return changed, nil
}

// parseDB takes the numbers of a stock Redis's 16 databases.
func parseDB(word []byte) (int64, error) {
	db, ok := parseInt(word)
	switch {
	case !ok:
		return 0, errNotInteger
	case db < math.MinInt32 || db > math.MaxInt32:
		return 0, replyError("ERR value is out of range, value must between -2147483648 and 2147483647")
	case db < 0 || db >= 16:
		return 0, replyError("ERR DB index is out of range")
	}
	return db, nil
}
