package redis

import (
	"bufio"
	"context"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/admin"
)

func TestARefusedCommandIsSkippedAndFailsItsTransaction(t *testing.T) {
	refused, large := "-"+string(errOverBudget), withArgument("SET k", 1<<20)
	withOptions := "*5" + strings.TrimPrefix(large, "*3") + "$2\r\nEX\r\n$1\r\n9\r\n"
	for send, want := range map[string][]string{
		large + withOptions:                                {refused, refused},
		"MGET" + strings.Repeat(" k", 1000) + "\r\n":       {refused},
		"MULTI\r\n" + large + "EXEC\r\n":                   {"+OK", refused, "-EXECABORT Transaction discarded because of previous errors."},
		withArgument("watch", 1<<20) + "MULTI\r\nEXEC\r\n": {refused, "+OK", "*-1"},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, client := connect(t, admin.Access{}, budgetBytes+1)
			go func() { _, _ = io.WriteString(client, "PING\r\n"+send+"PING\r\nQUIT\r\n") }()
			var got []string
			for replies := bufio.NewScanner(client); replies.Scan(); {
				got = append(got, replies.Text())
			}
			if want := slices.Concat([]string{"+PONG"}, want, []string{"+PONG", "+OK"}); !slices.Equal(got, want) {
				t.Errorf("%.30q: got %q, want %q", send, got, want)
			}
		})
	}
}

func TestALongCommandEndsOnlyIfItsClientLeaves(t *testing.T) {
	for name, c := range map[string]struct {
		act       func(net.Conn)
		ends      bool
		readAhead string
	}{
		"it waits":      {act: func(net.Conn) {}},
		"it sends more": {act: func(client net.Conn) { _, _ = io.WriteString(client, "P") }, readAhead: "P"},
		"it leaves":     {act: func(client net.Conn) { _ = client.Close() }, ends: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			client, socket := net.Pipe()
			conn := &conn{socket: socket}
			ctx, stop := conn.untilClientLeaves(context.Background())
			c.act(client)
			time.Sleep(time.Minute)
			ended := ctx.Err() != nil
			if stop(); ended != c.ends || string(conn.readAhead) != c.readAhead {
				t.Errorf("%s: ended is %v, and %q was read ahead", name, ended, conn.readAhead)
			}
		})
	}
}

func TestBatchesShrinkWhenMemoryIsShort(t *testing.T) {
	for spent, want := range map[int]int{0: maxSteps - freeSteps, budgetBytes / 2: 0} {
		synctest.Test(t, func(t *testing.T) {
			s, client := connect(t, admin.Access{}, spent)
			_, _ = io.WriteString(client, strings.Repeat("PING\r\n", 2000))
			_, err := io.ReadFull(client, make([]byte, 2000*len("+PONG\r\n")))
			if synctest.Wait(); err != nil || int(s.Admission.Memory.Used())-spent != want*stepBytes {
				t.Errorf("with %d bytes spent, a pipeline holds %d: %v", spent, int(s.Admission.Memory.Used())-spent, err)
			}
		})
	}
}
