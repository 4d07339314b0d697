//! Waiting for many descriptors.
//!
//! The `unsafe` functions need each pointer to have the length that is passed with it.

use std::{
    ffi::{c_int, c_ulong},
    time::Duration,
};

use ibvrs_boundary::{args::In, call::Call};
use ibvrs_core::{Errno, Error};
use ibvrs_rsockets::{Change, EpollEvent, Timeout};
use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, epoll_event, nfds_t, pollfd, timeval,
};

use super::{descriptor, sockets};

fn timeout(ms: c_int) -> Timeout {
    u64::try_from(ms).map_or(Timeout::Never, |ms| Timeout::of(Duration::from_millis(ms)))
}

pub unsafe extern "C" fn rpoll(queries: *mut pollfd, count: nfds_t, ms: c_int) -> c_int {
    Call("rpoll").waiting(async || {
        let queries = match count {
            0 => &mut [],
            _ if queries.is_null() => {
                return Err(Error::new(Errno::EFAULT, "the array is NULL"));
            }
            // SAFETY: as for poll(2), the array has `count` entries, which are the call's until it
            // returns.
            _ => unsafe { std::slice::from_raw_parts_mut(queries, count as usize) },
        };
        Ok(sockets()?.poll(queries, timeout(ms)).await? as c_int)
    })
}

/// Each set is NULL, or has a bit for each descriptor below `limit`.
pub unsafe extern "C" fn rselect(
    limit: c_int,
    read: *mut c_ulong,
    write: *mut c_ulong,
    except: *mut c_ulong,
    time: In<'_, timeval>,
) -> c_int {
    const BITS: usize = c_ulong::BITS as usize;
    // For each set: what it asks for, and what else puts a descriptor in it.
    let sets = [(read, POLLIN, POLLHUP | POLLERR), (write, POLLOUT, POLLERR), (except, POLLPRI, 0)];
    let sets = || sets.into_iter().filter(|(set, ..)| !set.is_null());
    Call("rselect").waiting(async || {
        let negative = |_| Error::invalid("a count or a time is negative");
        let limit = usize::try_from(limit).map_err(negative)?;
        let timeout = match time.optional() {
            Some(time) => Timeout::of(
                Duration::from_secs(time.tv_sec.try_into().map_err(negative)?).saturating_add(
                    Duration::from_micros(time.tv_usec.try_into().map_err(negative)?),
                ),
            ),
            None => Timeout::Never,
        };
        let query = |fd: usize| {
            // SAFETY: as for select(2), a set that is not NULL has a bit for each descriptor below
            // `limit`.
            let asked =
                sets().filter(|(set, ..)| unsafe { *set.add(fd / BITS) } >> (fd % BITS) & 1 != 0);
            pollfd {
                fd: fd as c_int,
                events: asked.fold(0, |events, (_, flag, _)| events | flag),
                revents: 0,
            }
        };
        let mut queries: Vec<_> = (0..limit).map(query).filter(|query| query.events != 0).collect();
        sockets()?.poll(&mut queries, timeout).await?;
        if let Some(closed) = queries.iter().find(|query| query.revents & POLLNVAL != 0) {
            return Err(Error::new(Errno::EBADF, format!("descriptor {} is not open", closed.fd)));
        }
        let mut count = 0;
        for (set, flag, also) in sets() {
            let ready = queries
                .iter()
                .filter(|query| query.events & flag != 0 && query.revents & (flag | also) != 0);
            // SAFETY: the set has `limit` bits in whole words, as select(2) needs, and each `fd` is
            // below that.
            unsafe {
                set.write_bytes(0, limit.div_ceil(BITS));
                for fd in ready.map(|query| query.fd as usize) {
                    *set.add(fd / BITS) |= 1 << (fd % BITS);
                    count += 1;
                }
            }
        }
        Ok(count)
    })
}

pub extern "C" fn repoll_create(flags: c_int) -> c_int {
    call!(repoll_create(flags)).or_negative(|| sockets()?.create_set(flags))
}

pub extern "C" fn repoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: In<'_, epoll_event>,
) -> c_int {
    call!(repoll_ctl(set, operation, fd)).or_minus_one(|| {
        let interest =
            || event.get().map(|event| EpollEvent { events: event.events, data: event.u64 });
        let change = match operation {
            libc::EPOLL_CTL_ADD => Change::Add(interest()?),
            libc::EPOLL_CTL_MOD => Change::Modify(interest()?),
            libc::EPOLL_CTL_DEL => Change::Delete,
            _ => return Err(Error::invalid(format!("{operation} is no operation on a set"))),
        };
        sockets()?.change_set(&*descriptor(set)?, fd, change)
    })
}

pub unsafe extern "C" fn repoll_wait(
    set: c_int,
    events: *mut epoll_event,
    most: c_int,
    ms: c_int,
) -> c_int {
    Call("repoll_wait").waiting(async || {
        if most < 1 || events.is_null() {
            return Err(Error::invalid("there is no room for an event"));
        }
        let ready = sockets()?.wait_for_set(&*descriptor(set)?, most as usize, timeout(ms)).await?;
        for (at, EpollEvent { events: flags, data }) in ready.iter().enumerate() {
            // SAFETY: as for epoll_wait(2), there is room for `most` events, and no more than that
            // are ready.
            unsafe { events.add(at).write(epoll_event { events: *flags, u64: *data }) };
        }
        Ok(ready.len() as c_int)
    })
}
