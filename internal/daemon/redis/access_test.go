package redis

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
)

func TestEveryCommandSaysWhichKeysItReaches(t *testing.T) {
	for name, cmd := range commands {
		if _, listed := reaches[name]; listed == (cmd.keys.first > 0) {
			t.Errorf("%s must have either a layout of keys or an entry in reaches", name)
		}
	}
	for name := range reaches {
		if commands[name] == nil {
			t.Errorf("reaches has %s, which is no command", name)
		}
	}
}

// A token's prefixes are checked against the layout, so a command must touch no other key.
func TestCommandsPlanOnlyTheKeysOfTheirLayout(t *testing.T) {
	for name, cmd := range commands {
		if cmd.plan == nil {
			continue
		}
		planned := false
		for n := 1; n <= 5; n++ {
			args := [][]byte{[]byte(name)}
			for i := 1; i < n; i++ {
				args = append(args, fmt.Append(nil, (i+1)%4)) // which suits offsets and bits too
			}
			if name == "select" {
				args = append(args[:1], []byte("0"))
			}
			var p plan
			if !fits(cmd.arity, args) {
				continue
			} else if _, err := cmd.plan(&p, args); err != nil {
				continue
			}
			planned = true
			var named [][]byte
			for i := cmd.keys.first; i > 0 && i < cmd.keys.end(args); i += cmd.keys.step {
				named = append(named, args[i])
			}
			isNamed := func(key []byte) bool {
				return slices.ContainsFunc(named, func(k []byte) bool { return bytes.Equal(k, key) })
			}
			for _, o := range p.ops {
				if !isNamed(o.Key) || o.Kind == ops.Copy && !isNamed(o.Value) {
					t.Errorf("%q plans %+v, outside its keys %q", args, o, named)
				}
			}
		}
		if !planned {
			t.Errorf("this test found no arguments that %s takes", name)
		}
	}
}
